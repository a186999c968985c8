sources = files(
  'base/buffer.c', 'base/child.c', 'base/error.c', 'base/files.c', 'base/json.c', 'base/loop.c',
  'base/message.c', 'base/system.c', 'base/text.c', 'base/util.c',
  'hash/blake3.c', 'hash/sha256.c',
  'census/census.c', 'census/cuda_discovery.c', 'census/identity.c', 'census/monitor.c',
  'census/nvml.c', 'census/probe.c', 'census/vulkan_discovery.c',
  'route/route.c', 'route/share.c',
  'manifest/manifest.c', 'manifest/options.c', 'manifest/sums.c',
  'shard/catalog.c', 'shard/dtype.c', 'shard/index.c', 'shard/safetensors.c', 'shard/scanner.c',
  'plan/board.c', 'plan/clip.c', 'plan/mesh.c', 'plan/model.c', 'plan/plan.c', 'plan/planner.c',
  'plan/split.c', 'plan/stages.c',
  'opener/caller.c', 'opener/companions.c', 'opener/feed.c', 'opener/headers.c', 'opener/layout.c',
  'opener/listing.c', 'opener/opener.c', 'opener/tree.c', 'opener/view.c',
  'backend/cuda.c', 'backend/cuda_driver.c', 'backend/host.c',
  'worker/calibrate.c', 'worker/in_place.c',
  'worker/lane.c', 'worker/memories.c', 'worker/pool.c', 'worker/reader.c',
  'worker/stream.c', 'worker/supply.c', 'worker/worker.c',
  'mesh/crew.c', 'mesh/frame.c', 'mesh/nccl.c', 'mesh/post.c', 'mesh/reduce.c', 'mesh/rendezvous.c',
  'mesh/replicate.c', 'mesh/team.c',
  'compute/collectives.c', 'compute/execute.c', 'compute/expression.c', 'compute/program.c',
  'service/adapters.c', 'service/binder.c', 'service/door.c', 'service/drafts.c',
  'service/gauges.c', 'service/item.c', 'service/jobs.c', 'service/ledger.c', 'service/placement.c',
  'service/rank_file.c', 'service/reports.c', 'service/rescan.c', 'service/result.c',
  'service/routes.c', 'service/run.c', 'service/run_crew.c', 'service/run_stream.c',
  'service/store.c', 'service/verdict.c', 'service/workers.c',
)

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))

embedded = []
if nvcc.found()
  kernels = custom_target(
    'kernels',
    input: 'backend/kernels.cu',
    output: 'kernels.fatbin',
    depfile: 'kernels.d',
    command: [
      find_program('../scripts/compile-kernels'), nvcc, meson.project_source_root(),
      '@INPUT@', '@OUTPUT@', '@DEPFILE@',
    ],
  )
  embedded = [kernels]
endif
# The assembler reads the image, which the compiler cannot report as a dependency. Making the
# source depend on it does.
kernels_image = custom_target(
  'kernels_image',
  input: ['backend/kernels_image.c'] + embedded,
  output: 'kernels_image.c',
  command: ['cp', '@INPUT0@', '@OUTPUT@'],
)

# The inner loops, each compiled for the instructions that it is chosen for at run time.
widths = {'4': []}
if host_machine.cpu_family() == 'x86_64'
  widths += {'8': ['-mavx2'], '16': ['-mavx512f']}
endif
loops = [
  static_library(
    'host_batch', 'backend/host_batch.c',
    c_args: ['-O3', '-fno-trapping-math'], include_directories: top,
  ),
]
foreach width, flags : widths
  loops += static_library(
    'blake3_' + width, 'hash/blake3_vector.c',
    c_args: ['-O2', '-DWIDTH=' + width] + flags, include_directories: top,
  )
endforeach

libraries = system + [dependency('jansson'), dependency('openssl'), dependency('liburing')]
core = declare_dependency(
  link_with: static_library(
    'core', sources, kernels_image,
    c_args: nvcc.found() ? ['-DKERNELS_FILE="@0@"'.format(kernels.full_path())] : [],
    link_whole: loops,
    include_directories: top,
    dependencies: libraries,
  ),
  include_directories: top,
  dependencies: libraries,
)
