sources += files(
  'cublas.c', 'cuda.c', 'cuda_map.c', 'cuda_source.c', 'formula.c', 'host.c', 'host_map.c',
  'host_rows.c', 'launch.c', 'script.c',
)
# The assembler reads these, which the compiler cannot report as a dependency.
sources += custom_target(
  'nvrtc',
  input: ['nvrtc.c', 'fused.cu', 'fused.h', 'scalars.h', '../backend/floats.h'],
  output: 'nvrtc.c',
  command: ['cp', '@INPUT0@', '@OUTPUT@'],
)
