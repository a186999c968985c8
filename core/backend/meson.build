sources += files('cuda.c', 'cuda_driver.c', 'host.c', 'region.c')
