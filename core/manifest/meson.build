sources += files('manifest.c', 'options.c', 'sums.c')
