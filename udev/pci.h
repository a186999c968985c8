/* The GPUs on the PCI bus, from sysfs. Opens no device. */
#pragma once

#include "core/census/exposure.h"

struct udev_device;

/* Appends a row for each display controller (class 03) and accelerator (class 12). */
void pci_list(struct census *census);
bool pci_is_gpu(struct udev_device *device);
