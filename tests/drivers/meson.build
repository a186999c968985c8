foreach name, source : {'cuda': 'cuda.c', 'nvidia-ml': 'nvml.c'}
  shared_library(name, source, 'scenario.c', soversion: '1', dependencies: core)
endforeach

umockdev = dependency('umockdev-1.0', required: false)
if umockdev.found()
  executable('testbed', 'testbed.c', dependencies: umockdev)
endif
