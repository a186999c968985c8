fs = declare_dependency(
  sources: files(
    'channel.c', 'succession.c', 'commands.c', 'file_operations.c', 'handles.c', 'keeper.c', 'main.c', 'mount.c', 'nodes.c',
    'operations.c', 'options.c', 'server.c', 'streams.c', 'tree.c',
  ),
  dependencies: [core, udev, dependency('fuse3', version: '>=3.14')],
)
