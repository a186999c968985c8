sources += files('collectives.c', 'execute.c', 'expression.c', 'program.c')
