sources += files('blake3.c', 'sha256.c')
