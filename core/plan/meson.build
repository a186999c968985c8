sources += files(
  'board.c', 'clip.c', 'mesh.c', 'model.c', 'parts.c', 'plan.c', 'planner.c', 'split.c', 'stages.c',
)
