/* Keeps a umockdev test bed. It prints the bed's directory, then takes commands, a line each:
 *   plug ADDRESS VENDOR CLASS     makes a PCI device
 *   event ADDRESS ACTION          sends a uevent for it
 *   unplug ADDRESS                removes it */
#include <stdio.h>
#include <string.h>
#include <umockdev.h>

int main(void)
{
    UMockdevTestbed *bed = umockdev_testbed_new();
    printf("%s\n", umockdev_testbed_get_root_dir(bed));
    fflush(stdout);
    for (char line[256]; fgets(line, sizeof(line), stdin);) {
        g_auto(GStrv) words = g_strsplit(g_strchomp(line), " ", 0);
        g_autofree char *path = g_strconcat("/sys/devices/", words[1], NULL);
        if (strcmp(words[0], "plug") == 0)
            g_free(umockdev_testbed_add_device(bed, "pci", words[1], NULL, "vendor", words[2],
                                               "device", "0x2330", "class", words[3], "numa_node",
                                               "1", NULL, "PCI_CLASS", words[3] + 2, NULL));
        else if (strcmp(words[0], "event") == 0)
            umockdev_testbed_uevent(bed, path, words[2]);
        else
            umockdev_testbed_remove_device(bed, path);
        puts("ok");
        fflush(stdout);
    }
    g_object_unref(bed);
    return 0;
}
