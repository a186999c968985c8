/* The keeper: the first process. It makes the mount, keeps a server running, and ends everything
 * when the mount goes or a signal comes. It never touches the mount. */
#pragma once

#include "fs/options.h"

/* Returns the exit status. In the background, the calling process exits once the mount serves. */
int keeper_run(struct options *options);
