sources += files('lines.c', 'manifest.c', 'options.c', 'slips.c', 'sums.c')
