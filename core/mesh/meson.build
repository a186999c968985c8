sources += files(
  'crew.c', 'frame.c', 'nccl.c', 'post.c', 'reduce.c', 'rendezvous.c', 'replicate.c', 'team.c',
)
