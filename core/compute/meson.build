sources += files(
  'collectives.c', 'elementwise.c', 'execute.c', 'expr.c', 'expression.c', 'functions.c',
  'matrices.c', 'placing.c', 'program.c', 'promotion.c', 'reductions.c', 'rows.c', 'shape.c',
  'steps.c',
)
