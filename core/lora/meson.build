sources += files('config.c', 'lora.c', 'merge.c')
