subdir('drivers')
executable(
  'attach_probe', 'mount/attach_probe.c',
  link_with: libshardfs, include_directories: top,
)
