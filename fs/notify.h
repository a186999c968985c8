/* Tells a service manager how the mount is doing, as sd_notify(3) describes. Keeper only. */
#pragma once

/* Takes NOTIFY_SOCKET out of the environment, so that no helper inherits it. */
void notify_start(void);
/* Does nothing if there is no manager. */
void notify(const char *assignments);
