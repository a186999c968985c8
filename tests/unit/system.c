/* Threads and the CPUs that they may use. */
#include <sched.h>

#include "core/base/system.h"
#include "tests/unit/checks.h"

static void note_cpus(void *counts, unsigned number)
{
    cpu_set_t set;
    sched_getaffinity(0, sizeof(set), &set);
    ((int *)counts)[number] += CPU_COUNT(&set);
}

Test(cpus, a_thread_and_its_helpers_give_up_one_but_never_the_last)
{
    int cpus = 0;
    note_cpus(&cpus, 0);
    for (int left = cpus - 1; left >= 0; left--) {
        avoid_first_cpu();
        int counts[3] = {0};
        run_on_threads(COUNT(counts), note_cpus, counts);
        for (size_t i = 0; i < COUNT(counts); i++)
            cr_assert_eq(counts[i], MAX(left, 1));
    }
}
