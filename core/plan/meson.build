sources += files(
  'board.c', 'clip.c', 'mesh.c', 'model.c', 'plan.c', 'planner.c', 'split.c', 'stages.c',
)
