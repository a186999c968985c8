#include "core/route/route.h"
#include "tests/unit/checks.h"

static const struct secret key = {{1}}, other_key = {{2}};
static struct route route, parsed;
static struct error error;

static void make_route(void)
{
    json_setup();
    route = (struct route){.workload = "test", .count = 2};
    for (uint32_t i = 0; i < 2; i++) {
        route.devices[i] = (struct route_device){{"cuda", "", "pci:0000:01:00.0/numa:0", "GPU",
                                                  "nvidia 580", "cuda 13.0", 0x10de, 1, 80 * GIB},
                                                 i,
                                                 1 + 2 * i,
                                                 true,
                                                 true,
                                                 {MIB, 2, {100, 90}}};
        SET_TEXT(route.devices[i].identity.physical, "gpu-%c", 'a' + i);
    }
    assert_ok(route_set_limit(&route, 100 * GIB, &error));
    route_sign(&route, &key);
}

TestSuite(route, .init = make_route);

static json_t *exported(void)
{
    AUTO_BUFFER text = {0};
    route_print(&route, &text);
    return json_loads(text.data, 0, NULL);
}

static int import(json_t *document, const struct secret *with)
{
    AUTO_BUFFER text = {0};
    json_print(&text, json_incref(document), JSON_SORT_KEYS | JSON_INDENT(7));
    return route_parse(text.data, text.size, with, &parsed, &error);
}

Test(route, survives_reformatting_and_has_the_contracts_keys)
{
    json_auto_t *document = exported();
    assert_ok(import(document, &key));
    assert_ok(route_authenticate(&parsed, &key, &error));
    cr_assert(parsed.devices[1].weight == 3 && parsed.devices[1].budget == 50 * GIB);
    cr_assert_eq(
        0, json_unpack(document,
                       "{s:i, s:s, s:s, s:s, s:i, s:s, s:[{s:s, s:s, s:s, s:s, s:i, s:i, s:s, s:s, "
                       "s:i, s:i, s:b, s:b, s:i, s:{s:i, s:[ii]}, s:i}]}",
                       "schema_version", &(int){0}, "workload_identity", &(const char *){0},
                       "detector_digest", &(const char *){0}, "config_digest", &(const char *){0},
                       "process_resident_limit_bytes", &(int){0}, "authenticated_digest",
                       &(const char *){0}, "devices", "api", &(const char *){0},
                       "physical_identity", &(const char *){0}, "topology_identity",
                       &(const char *){0}, "name", &(const char *){0}, "vendor_id", &(int){0},
                       "device_id", &(int){0}, "driver_identity", &(const char *){0},
                       "runtime_identity", &(const char *){0}, "capacity_bytes", &(int){0},
                       "api_ordinal", &(int){0}, "software_eligible", &(int){0}, "display_eligible",
                       &(int){0}, "workload_weight", &(int){0}, "timing", "sample_bytes", &(int){0},
                       "trials_ns", &(int){0}, &(int){0}, "resident_budget_bytes", &(int){0}));
}

Test(route, the_schema_is_checked_first)
{
    json_auto_t *document = exported();
    json_set_u64(document, "schema_version", 1);
    assert_fails(import(document, &other_key), "unsupported GPU device route schema 1; expected 2");
}

static size_t change_each_field(json_t *document, json_t *object)
{
    const char *name;
    json_t *value;
    size_t changed = 0;
    json_object_foreach (object, name, value) {
        if (equal(name, "schema_version"))
            continue;
        json_incref(value);
        json_object_set_new(object, name,
                            json_is_string(value) ? json_string("x") : json_integer(5));
        assert_fails(import(document, &key), "authentication digest mismatch");
        json_object_set_new(object, name, value);
        changed++;
    }
    json_set_u64(object, "added", 1);
    assert_fails(import(document, &key), "authentication digest mismatch");
    json_object_del(object, "added");
    return changed;
}

Test(route, any_change_or_another_key_is_a_mismatch)
{
    json_auto_t *document = exported();
    json_t *device = json_array_get(json_object_get(document, "devices"), 1);
    cr_assert_eq(change_each_field(document, document), 6);
    cr_assert_eq(change_each_field(document, device), 15);
    cr_assert_eq(change_each_field(document, json_object_get(device, "timing")), 2);
    assert_ok(import(document, &key));
    assert_fails(import(document, &other_key), "authentication digest mismatch");
    route.devices[0].weight++;
    assert_fails(route_authenticate(&route, &key, &error), "authentication digest mismatch");
}

Test(route, a_signed_duplicate_is_refused)
{
    SET_TEXT(route.devices[1].identity.physical, "gpu-a");
    SET_TEXT(route.devices[1].identity.topology, "elsewhere");
    route_sign(&route, &key);
    json_auto_t *document = exported();
    assert_fails(import(document, &key), "duplicate physical adapter");
}

Test(route, the_live_set)
{
    struct identity a = route.devices[0].identity, b = route.devices[1].identity, unrelated = a;
    SET_TEXT(unrelated.physical, "gpu-0");
    assert_ok(route_check_live(&route, (const struct identity *[]){&unrelated, &a, &b}, 3, &error));
    assert_fails(route_check_live(&route, (const struct identity *[]){&unrelated, &b}, 2, &error),
                 "requires 2 device");
    assert_fails(route_check_live(&route, (const struct identity *[]){&b, &a}, 2, &error),
                 "ordered position 0");
    SET_TEXT(a.driver, "nvidia 590");
    assert_fails(route_check_live(&route, (const struct identity *[]){&a, &b}, 2, &error),
                 "ordered position 0");
}

Test(route, the_device_set_is_identities_alone)
{
    struct digest before = route_device_set(&route);
    route.devices[0].weight = 2;
    route.devices[1].weight = 5;
    route.devices[1].ordinal = 7;
    struct digest reweighted = route_device_set(&route);
    SET_TEXT(route.devices[1].identity.driver, "nvidia 590");
    struct digest upgraded = route_device_set(&route);
    cr_assert(digest_equal(&before, &reweighted) && !digest_equal(&before, &upgraded));
}

Test(route, the_lower_limit_holds)
{
    uint64_t budgets[2];
    assert_ok(route_budgets_under(&route, 20 * GIB, budgets, &error));
    cr_assert_eq(budgets[0], 10 * GIB);
    assert_ok(route_budgets_under(&route, UINT64_MAX, budgets, &error));
    cr_assert_eq(budgets[0], 50 * GIB);
}
