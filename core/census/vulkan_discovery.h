/* Lists Vulkan's devices. Loads every installed driver, so only a helper process may call it. */
#pragma once

#include "core/census/exposure.h"

/* Appends the devices, or a failure. A machine without Vulkan adds neither. */
void vulkan_discover(struct census *census);
