sources += files(
  'caller.c', 'companions.c', 'feed.c', 'headers.c', 'layout.c', 'listing.c', 'opener.c', 'tree.c',
  'view.c',
)
