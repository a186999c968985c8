sources += files('catalog.c', 'dtype.c', 'index.c', 'safetensors.c', 'scanner.c')
