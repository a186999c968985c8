sources += files(
  'adapters.c', 'binder.c', 'door.c', 'drafts.c', 'gauges.c', 'item.c', 'jobs.c', 'ledger.c',
  'records.c', 'result_record.c',
  'placement.c', 'rank_file.c', 'reports.c', 'rescan.c', 'result.c', 'routes.c', 'run.c',
  'run_compute.c', 'run_crew.c', 'run_stream.c', 'store.c', 'verdict.c', 'workers.c',
)
