udev = declare_dependency(
  sources: files('hotplug.c', 'pci.c'),
  dependencies: dependency('libudev'),
)
