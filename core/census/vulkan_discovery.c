#include "core/census/vulkan_discovery.h"

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "core/base/system.h"
#include "core/base/text.h"

#define VULKAN_FUNCTIONS(X)                                                                        \
    X(vkCreateInstance)                                                                            \
    X(vkDestroyInstance)                                                                           \
    X(vkEnumeratePhysicalDevices)                                                                  \
    X(vkEnumerateDeviceExtensionProperties)                                                        \
    X(vkGetPhysicalDeviceProperties2)                                                              \
    X(vkGetPhysicalDeviceMemoryProperties)                                                         \
    X(vkGetPhysicalDeviceQueueFamilyProperties)
#define MEMBER(name) PFN_##name name;
#define SYMBOL(name) {#name, offsetof(struct vulkan, name)},

struct vulkan {
    VULKAN_FUNCTIONS(MEMBER)
};

static bool has_extension(const struct vulkan *vk, VkPhysicalDevice device, const char *name)
{
    uint32_t count = 0;
    vk->vkEnumerateDeviceExtensionProperties(device, NULL, &count, NULL);
    AUTO_FREE VkExtensionProperties *extensions = NEW(VkExtensionProperties, count);
    vk->vkEnumerateDeviceExtensionProperties(device, NULL, &count, extensions);
    for (uint32_t i = 0; i < count; i++)
        if (equal(extensions[i].extensionName, name))
            return true;
    return false;
}

static bool can_compute(const struct vulkan *vk, VkPhysicalDevice device)
{
    VkQueueFamilyProperties families[32];
    uint32_t count = COUNT(families);
    vk->vkGetPhysicalDeviceQueueFamilyProperties(device, &count, families);
    for (uint32_t i = 0; i < count; i++)
        if (families[i].queueFlags & VK_QUEUE_COMPUTE_BIT)
            return true;
    return false;
}

static uint64_t largest_local_heap(const struct vulkan *vk, VkPhysicalDevice device)
{
    VkPhysicalDeviceMemoryProperties memory;
    vk->vkGetPhysicalDeviceMemoryProperties(device, &memory);
    uint64_t largest = 0;
    for (uint32_t i = 0; i < memory.memoryHeapCount; i++)
        if (memory.memoryHeaps[i].flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)
            largest = MAX(largest, memory.memoryHeaps[i].size);
    return largest;
}

static struct exposure describe(const struct vulkan *vk, VkPhysicalDevice device, uint32_t ordinal)
{
    VkPhysicalDevicePCIBusInfoPropertiesEXT bus = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT};
    VkPhysicalDeviceDriverProperties driver = {
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_DRIVER_PROPERTIES};
    VkPhysicalDeviceIDProperties ids = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES};
    VkPhysicalDeviceProperties2 all = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2,
                                       .pNext = &ids};
    bool on_pci = has_extension(vk, device, VK_EXT_PCI_BUS_INFO_EXTENSION_NAME);
    if (on_pci)
        ids.pNext = &bus;
    if (has_extension(vk, device, VK_KHR_DRIVER_PROPERTIES_EXTENSION_NAME)) {
        driver.pNext = ids.pNext;
        ids.pNext = &driver;
    }
    vk->vkGetPhysicalDeviceProperties2(device, &all);

    const VkPhysicalDeviceProperties *basic = &all.properties;
    struct exposure row = {
        .identity = {.api = "vulkan",
                     .vendor_id = basic->vendorID,
                     .device_id = basic->deviceID,
                     .capacity = largest_local_heap(vk, device)},
        .ordinal = ordinal,
        .is_software = basic->deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU,
        .is_display_only = !can_compute(vk, device),
        .numa = -1,
    };
    SET_TEXT(row.identity.name, "%s", basic->deviceName);
    if (driver.driverName[0])
        SET_TEXT(row.identity.driver, "%s %s", driver.driverName, driver.driverInfo);
    SET_TEXT(row.identity.runtime, "vulkan %u.%u.%u", VK_API_VERSION_MAJOR(basic->apiVersion),
             VK_API_VERSION_MINOR(basic->apiVersion), VK_API_VERSION_PATCH(basic->apiVersion));
    if (memcmp(ids.deviceUUID, (uint8_t[VK_UUID_SIZE]){0}, VK_UUID_SIZE) != 0)
        SET_TEXT(row.identity.physical, "%s", uuid_text("GPU-", ids.deviceUUID).text);
    if (on_pci)
        SET_TEXT(row.pci, "%04x:%02x:%02x.%x", bus.pciDomain, bus.pciBus, bus.pciDevice,
                 bus.pciFunction);
    return row;
}

static void record_failure(struct census *census, const char *operation, VkResult result)
{
    AUTO_FREE char *message =
        format("Vulkan device discovery failed during %s: VkResult %d", operation, result);
    census_fail(census, "vulkan", "", operation, message);
}

void vulkan_discover(struct census *census)
{
    static const struct symbol symbols[] = {VULKAN_FUNCTIONS(SYMBOL)};
    struct vulkan vk;
    struct error error;
    int loaded = load_library("libvulkan.so.1", symbols, COUNT(symbols), &vk, &error);
    if (loaded < 0) {
        if (loaded != -ENOENT)
            census_fail(census, "vulkan", "", "load_library", error.text);
        return;
    }
    VkApplicationInfo application = {.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                     .pApplicationName = "shardfs",
                                     .apiVersion = VK_API_VERSION_1_1};
    VkInstanceCreateInfo request = {.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                    .pApplicationInfo = &application};
    VkInstance instance;
    VkResult result = vk.vkCreateInstance(&request, NULL, &instance);
    if (result != VK_SUCCESS) {
        if (result != VK_ERROR_INCOMPATIBLE_DRIVER) /* a loader with no driver */
            record_failure(census, "create_instance", result);
        return;
    }
    VkPhysicalDevice devices[MAX_EXPOSURES];
    uint32_t count = COUNT(devices);
    result = vk.vkEnumeratePhysicalDevices(instance, &count, devices);
    /* The loader gives INITIALIZATION_FAILED when its drivers find no hardware. */
    if (result < 0 && result != VK_ERROR_INITIALIZATION_FAILED)
        record_failure(census, "enumerate_devices", result);
    for (uint32_t i = 0; result >= 0 && i < count; i++)
        PUSH(census->exposures, describe(&vk, devices[i], i));
    vk.vkDestroyInstance(instance, NULL);
}
