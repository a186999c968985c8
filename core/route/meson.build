sources += files('route.c', 'share.c')
