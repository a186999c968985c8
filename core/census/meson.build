sources += files(
  'census.c', 'cuda_discovery.c', 'identity.c', 'monitor.c', 'nvml.c', 'probe.c',
  'vulkan_discovery.c',
)
