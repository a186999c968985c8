#include "core/route/route.h"

#include "core/base/text.h"

#define DIGEST_KEY "authenticated_digest"
#define CANONICAL (JSON_COMPACT | JSON_SORT_KEYS | JSON_ENSURE_ASCII)

static int divide(const struct route *route, uint64_t limit, uint64_t *budgets, struct error *error)
{
    uint64_t capacities[MAX_DEVICES] = {0};
    for (size_t i = 0; i < route->count; i++)
        capacities[i] = route->devices[i].identity.capacity;
    return divide_budgets(capacities, route->count, limit, budgets, error);
}

int route_set_limit(struct route *route, uint64_t limit, struct error *error)
{
    uint64_t budgets[MAX_DEVICES];
    TRY(divide(route, limit, budgets, error));
    route->limit = 0;
    for (size_t i = 0; i < route->count; i++)
        route->limit += route->devices[i].budget = budgets[i];
    if (limit != UINT64_MAX)
        route->limit = limit;
    return 0;
}

int route_budgets_under(const struct route *route, uint64_t limit, uint64_t *budgets,
                        struct error *error)
{
    TRY(divide(route, limit, budgets, error));
    for (size_t i = 0; i < route->count; i++)
        budgets[i] = MIN(budgets[i], route->devices[i].budget);
    return 0;
}

static json_t *device_to_json(const struct route_device *device)
{
    json_t *trials = json_array();
    for (uint32_t i = 0; i < device->timing.trial_count; i++)
        json_array_append_new(trials, json_integer((json_int_t)device->timing.trials_ns[i]));
    json_t *object = identity_to_json(&device->identity);
    json_object_update_new(
        object, json_pack("{s:i, s:b, s:b, s:i, s:{s:I, s:o}, s:I}", "api_ordinal", device->ordinal,
                          "software_eligible", device->software_eligible, "display_eligible",
                          device->display_eligible, "workload_weight", device->weight, "timing",
                          "sample_bytes", (json_int_t)device->timing.sample_bytes, "trials_ns",
                          trials, "resident_budget_bytes", (json_int_t)device->budget));
    return object;
}

static json_t *unsigned_json(const struct route *route)
{
    json_t *devices = json_array();
    for (size_t i = 0; i < route->count; i++)
        json_array_append_new(devices, device_to_json(&route->devices[i]));
    return json_pack("{s:i, s:s, s:s, s:s, s:I, s:o}", "schema_version", ROUTE_SCHEMA,
                     "workload_identity", route->workload, "detector_digest",
                     hex32(route->detector.bytes).text, "config_digest",
                     hex32(route->config.bytes).text, "process_resident_limit_bytes",
                     (json_int_t)route->limit, "devices", devices);
}

/* The MAC covers sorted, compact JSON, so it covers any key that is added and ignores layout. */
static struct digest mac(json_t *fields, const struct secret *key)
{
    AUTO_BUFFER text = {0};
    buffer_puts(&text, "shardfs route\n");
    json_print(&text, fields, CANONICAL);
    return hmac_sha256(key, text.data, text.size);
}

void route_sign(struct route *route, const struct secret *key)
{
    route->authenticated = mac(unsigned_json(route), key);
}

void route_print(const struct route *route, struct buffer *out)
{
    json_t *object = unsigned_json(route);
    json_object_set_new(object, DIGEST_KEY, json_string(hex32(route->authenticated.bytes).text));
    json_print(out, object, JSON_INDENT(2));
    buffer_puts(out, "\n");
}

static bool digest_at(const json_t *object, const char *key, struct digest *digest)
{
    const char *text = json_text_at(object, key);
    return strlen(text) == 2 * sizeof(*digest) && parse_hex(text, digest->bytes, sizeof(*digest));
}

static int check_mac(json_t *fields, const struct digest *claimed, const struct secret *key,
                     struct error *error)
{
    struct digest computed = mac(fields, key);
    if (!digest_equal_in_constant_time(&computed, claimed))
        return FAIL(error, EINVAL,
                    "route authentication digest mismatch: it was edited, or made under another "
                    "key; calibrate it again");
    return 0;
}

static int check_devices(const struct route *route, struct error *error)
{
    for (size_t i = 0; i < route->count; i++) {
        const struct route_device *device = &route->devices[i];
        for (size_t j = 0; j < i; j++)
            if (equal(route->devices[j].identity.physical, device->identity.physical))
                return FAIL(error, EINVAL, "duplicate physical adapter %s at positions %zu and %zu",
                            device->identity.physical, j, i);
        if (device->weight < 1 || device->weight > MAX_WEIGHT)
            return FAIL(error, EINVAL, "device %zu's workload_weight is not from 1 to 10^9", i);
        if (device->timing.trial_count < 1 || device->timing.trial_count > MAX_TRIALS)
            return FAIL(error, EINVAL, "device %zu does not have 1 to 64 trials_ns", i);
        if (!device->software_eligible || !device->display_eligible)
            return FAIL(error, EINVAL, "device %zu is a software or display-only adapter", i);
    }
    return 0;
}

int route_authenticate(const struct route *route, const struct secret *key, struct error *error)
{
    TRY(check_mac(unsigned_json(route), &route->authenticated, key, error));
    return check_devices(route, error);
}

static int device_from_json(const json_t *object, struct route_device *device, struct error *error)
{
    const json_t *timing = json_object_get(object, "timing");
    const json_t *trials = json_object_get(timing, "trials_ns");
    *device = (struct route_device){
        .ordinal = (uint32_t)json_u64_at(object, "api_ordinal"),
        .weight = (uint32_t)MIN(json_u64_at(object, "workload_weight"), UINT32_MAX),
        .software_eligible = json_is_true(json_object_get(object, "software_eligible")),
        .display_eligible = json_is_true(json_object_get(object, "display_eligible")),
        .timing = {json_u64_at(timing, "sample_bytes"), (uint32_t)json_array_size(trials)},
        .budget = json_u64_at(object, "resident_budget_bytes"),
    };
    for (size_t i = 0; i < MIN(json_array_size(trials), MAX_TRIALS); i++)
        device->timing.trials_ns[i] = (uint64_t)json_integer_value(json_array_get(trials, i));
    return identity_from_json(object, &device->identity, error);
}

int route_parse(const char *text, size_t size, const struct secret *key, struct route *route,
                struct error *error)
{
    if (memchr(text, '\0', MIN(size, 4)))
        return FAIL(error, EINVAL, "the route is not valid JSON: save it as UTF-8, not UTF-16");
    const char *start = size >= 3 ? skip_byte_order_mark(text) : text;
    json_error_t problem;
    json_auto_t *object =
        json_loadb(start, size - (size_t)(start - text), JSON_REJECT_DUPLICATES, &problem);
    if (!object)
        return FAIL(error, EINVAL, "the route is not valid JSON: line %d: %s", problem.line,
                    problem.text);
    const json_t *schema = json_object_get(object, "schema_version");
    if (!json_is_integer(schema))
        return FAIL(error, EINVAL, "the route has no integer schema_version");
    if (json_integer_value(schema) != ROUTE_SCHEMA)
        return FAIL(error, EINVAL, "unsupported GPU device route schema %lld; expected %d",
                    json_integer_value(schema), ROUTE_SCHEMA);

    *route = (struct route){0};
    digest_at(object, DIGEST_KEY, &route->authenticated);
    json_object_del(object, DIGEST_KEY);
    TRY(check_mac(json_incref(object), &route->authenticated, key, error));

    const json_t *devices = json_object_get(object, "devices");
    if (json_array_size(devices) < 1 || json_array_size(devices) > MAX_DEVICES ||
        !digest_at(object, "detector_digest", &route->detector) ||
        !digest_at(object, "config_digest", &route->config))
        return FAIL(error, EINVAL, "a route needs both digests and 1 to %d devices", MAX_DEVICES);
    SET_TEXT(route->workload, "%s", json_text_at(object, "workload_identity"));
    route->limit = json_u64_at(object, "process_resident_limit_bytes");
    route->count = json_array_size(devices);
    for (size_t i = 0; i < route->count; i++)
        TRY(device_from_json(json_array_get(devices, i), &route->devices[i], error));
    return check_devices(route, error);
}

static bool names(const struct route *route, const struct identity *identity)
{
    for (size_t i = 0; i < route->count; i++)
        if (equal(route->devices[i].identity.physical, identity->physical))
            return true;
    return false;
}

static const char *first_missing(const struct route *route, const struct identity *const *live,
                                 size_t count)
{
    for (size_t i = 0; i < route->count; i++) {
        const char *physical = route->devices[i].identity.physical;
        size_t at = 0;
        while (at < count && !equal(live[at]->physical, physical))
            at++;
        if (at == count)
            return physical;
    }
    return "an adapter";
}

int route_check_live(const struct route *route, const struct identity *const *online, size_t count,
                     struct error *error)
{
    const struct identity *live[MAX_DEVICES];
    size_t live_count = 0;
    for (size_t i = 0; i < count && live_count < MAX_DEVICES; i++)
        if (names(route, online[i]))
            live[live_count++] = online[i];
    if (live_count != route->count)
        return FAIL(error, ENODEV, "the route requires %zu device%s, but %zu %s live: %s is not",
                    route->count, route->count == 1 ? "" : "s", live_count,
                    live_count == 1 ? "is" : "are", first_missing(route, live, live_count));
    for (size_t i = 0; i < live_count; i++) {
        const char *field = identity_difference(&route->devices[i].identity, live[i]);
        if (field)
            return FAIL(error, ENODEV,
                        "the adapter at ordered position %zu is not the one that was calibrated: "
                        "its %s differs; calibrate the route again",
                        i, field);
    }
    return 0;
}

struct digest route_device_set(const struct route *route)
{
    json_t *identities = json_array();
    for (size_t i = 0; i < route->count; i++)
        json_array_append_new(identities, identity_to_json(&route->devices[i].identity));
    AUTO_BUFFER text = {0};
    json_print(&text, identities, CANONICAL);
    return sha256(text.data, text.size);
}
