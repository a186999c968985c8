#include "udev/hotplug.h"

#include <libudev.h>

#include "core/base/loop.h"
#include "core/base/text.h"
#include "udev/pci.h"

static struct udev_monitor *monitor;
static struct hotplug_handlers handlers;
static char *subsystems; /* between commas */

static void dispatch(struct udev_device *device)
{
    const char *subsystem = udev_device_get_subsystem(device),
               *action = udev_device_get_action(device);
    const char *name = udev_device_get_sysname(device);
    if (!subsystem || !action || !name)
        return;
    AUTO_FREE char *key = format(",%s,", subsystem);
    bool is_gpu = equal(subsystem, "pci") && pci_is_gpu(device);
    if (is_gpu && equal(action, "remove"))
        handlers.removed(name, "it was removed from the PCI bus");
    else if (is_gpu && equal(action, "unbind"))
        handlers.removed(name, "its driver was unbound");
    else if (equal(subsystem, "drm") && equal(action, "change"))
        return; /* a screen was plugged in */
    else if (is_gpu || strstr(subsystems, key) ||
             (equal(subsystem, "module") && starts_with(name, "nvidia")))
        handlers.changed();
}

static void on_event(struct watch *watch, uint32_t events)
{
    (void)watch;
    errno = 0;
    struct udev_device *device = udev_monitor_receive_device(monitor);
    if (device)
        dispatch(device);
    if (errno == ENOBUFS || events & EPOLLERR) {
        log_line("hotplug events were lost; taking a new census");
        handlers.changed();
    }
    udev_device_unref(device);
}

int hotplug_start(const struct hotplug_handlers *wanted, const char *more, struct error *error)
{
    static struct watch watch = {.ready = on_event};
    handlers = *wanted;
    subsystems = format(",drm,accel,%s,", more ? more : "");
    monitor = udev_monitor_new_from_netlink(udev_new(), "kernel");
    int result = monitor ? udev_monitor_enable_receiving(monitor) : -errno;
    if (!monitor || result < 0)
        return FAIL(error, -result, "cannot listen for hotplug events: %s", strerror(-result));
    /* libudev's own size is 128 MiB. One census is cheaper than reading a backlog of that. */
    udev_monitor_set_receive_buffer_size(monitor, MIB);
    watch.fd = udev_monitor_get_fd(monitor);
    loop_watch(&watch, EPOLLIN);
    return 0;
}
