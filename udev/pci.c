#include "udev/pci.h"

#include <glob.h>
#include <libudev.h>

/* Management controllers and emulated adapters, which have a frame buffer and nothing more. */
static const unsigned display_vendors[] = {
    0x1013, /* Cirrus Logic */
    0x102b, /* Matrox */
    0x1234, /* QEMU */
    0x126f, /* Silicon Motion */
    0x1414, /* Hyper-V */
    0x1a03, /* ASPEED */
    0x1b36, /* QXL */
    0x1d0f, /* Amazon */
};

static long number(struct udev_device *device, const char *attribute, long otherwise)
{
    const char *text = udev_device_get_sysattr_value(device, attribute);
    return text ? strtol(text, NULL, 0) : otherwise;
}

static long base_class(struct udev_device *device)
{
    /* A device that has been removed has only the properties of its event. */
    const char *property = udev_device_get_property_value(device, "PCI_CLASS");
    return (property ? strtol(property, NULL, 16) : number(device, "class", 0)) >> 16;
}

bool pci_is_gpu(struct udev_device *device)
{
    return base_class(device) == 0x03 || base_class(device) == 0x12;
}

static bool has_drm_node(struct udev_device *device, const char *kind)
{
    AUTO_FREE char *pattern = format("%s/drm/%s*", udev_device_get_syspath(device), kind);
    glob_t found = {0};
    bool any = glob(pattern, GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return any;
}

static bool is_display_only(struct udev_device *device, uint64_t vendor)
{
    if (base_class(device) != 0x03 || vendor == VENDOR_NVIDIA)
        return false;
    for (size_t i = 0; i < COUNT(display_vendors); i++)
        if (vendor == display_vendors[i])
            return true;
    return has_drm_node(device, "card") && !has_drm_node(device, "renderD");
}

static struct exposure describe(struct udev_device *device, uint32_t ordinal)
{
    struct exposure row = {.identity = {.api = "pci",
                                        .vendor_id = (uint64_t)number(device, "vendor", 0),
                                        .device_id = (uint64_t)number(device, "device", 0)},
                           .ordinal = ordinal,
                           .numa = (int)number(device, "numa_node", -1)};
    exposure_set_pci(&row, udev_device_get_sysname(device));
    row.is_display_only = is_display_only(device, row.identity.vendor_id);
    const char *driver = udev_device_get_driver(device);
    const char *model = udev_device_get_property_value(device, "ID_MODEL_FROM_DATABASE");
    SET_TEXT(row.identity.driver, "%s", driver ? driver : "");
    if (model)
        SET_TEXT(row.identity.name, "%s", model);
    else
        SET_TEXT(row.identity.name, "PCI device %04x:%04x", (unsigned)row.identity.vendor_id,
                 (unsigned)row.identity.device_id);
    return row;
}

void pci_list(struct census *census)
{
    struct udev *udev = udev_new();
    struct udev_enumerate *search = udev ? udev_enumerate_new(udev) : NULL;
    if (search && udev_enumerate_add_match_subsystem(search, "pci") >= 0)
        udev_enumerate_scan_devices(search);
    struct udev_list_entry *entry;
    udev_list_entry_foreach (entry, search ? udev_enumerate_get_list_entry(search) : NULL) {
        struct udev_device *device =
            udev_device_new_from_syspath(udev, udev_list_entry_get_name(entry));
        if (device && pci_is_gpu(device))
            PUSH(census->exposures, describe(device, (uint32_t)census->exposures.count));
        udev_device_unref(device);
    }
    udev_enumerate_unref(search);
    udev_unref(udev);
}
