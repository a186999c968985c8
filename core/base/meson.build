sources += files(
  'buffer.c', 'child.c', 'error.c', 'files.c', 'json.c', 'loop.c', 'message.c', 'system.c',
  'text.c', 'util.c',
)
