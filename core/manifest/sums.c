#include "core/manifest/sums.h"

#include <strings.h>

#include "core/base/text.h"

#define HEX_DIGITS "0123456789abcdefABCDEF"
enum { SUM_DIGITS = 64 };

static int unescape(char *path, struct error *error)
{
    char *out = path;
    for (const char *in = path; *in; in++) {
        if (*in != '\\') {
            *out++ = *in;
            continue;
        }
        in++;
        if (*in != '\\' && *in != 'n' && *in != 'r')
            return FAIL(error, EINVAL, "the sum's file name has an unknown escape");
        *out++ = (char)(*in == 'n' ? '\n' : *in == 'r' ? '\r' : '\\');
    }
    *out = '\0';
    return 0;
}

static int wrong_length(size_t digits, struct error *error)
{
    const char *guess = digits == 32    ? " (MD5?)"
                        : digits == 40  ? " (SHA-1?)"
                        : digits == 128 ? " (SHA-512?)"
                                        : "";
    return FAIL(error, EINVAL, "the sum has %zu hex digits%s; BLAKE3 and SHA-256 sums have 64",
                digits, guess);
}

/* NAME (PATH) = HEX, also without the first space as OpenSSL prints it. */
static int parse_tagged(char *line, struct expected_sum *sum, char **path, struct error *error)
{
    size_t tag = strcspn(line, " (/");
    char *open = line + tag + (line[tag] == ' '), *close = strrchr(line, ')');
    if (!tag || *open != '(' || !close)
        return 0;
    const char *hex = close + 1 + strspn(close + 1, " ");
    if (*hex++ != '=')
        return 0;
    hex += strspn(hex, " ");
    size_t digits = strspn(hex, HEX_DIGITS);
    if (digits < 16 || hex[digits + strspn(hex + digits, " \t")])
        return 0;

    AUTO_FREE char *name = duplicate(line, tag);
    if (strcasecmp(name, "BLAKE3") == 0)
        sum->algorithms = BLAKE3;
    else if (strcasecmp(name, "SHA256") == 0 || strcasecmp(name, "SHA2-256") == 0)
        sum->algorithms = SHA256;
    else
        return FAIL(error, EINVAL, "%s sums are not supported; use BLAKE3 or SHA256", name);
    if (digits != SUM_DIGITS)
        return wrong_length(digits, error);
    parse_hex(hex, sum->digest.bytes, sizeof(sum->digest));
    *close = '\0';
    *path = open + 1;
    return 1;
}

static int parse_untagged(char *line, struct expected_sum *sum, char **path, struct error *error)
{
    size_t digits = strspn(line, HEX_DIGITS);
    char *rest = line + digits;
    if (digits < 32 || (*rest != ' ' && *rest != '\t'))
        return 0;
    if (digits != SUM_DIGITS)
        return wrong_length(digits, error);
    sum->algorithms = BLAKE3 | SHA256;
    parse_hex(line, sum->digest.bytes, sizeof(sum->digest));
    *path = rest + 1 + (rest[1] == ' ' || rest[1] == '*');
    return 1;
}

int sum_parse(char *line, struct expected_sum *sum, char **path, struct error *error)
{
    bool escaped = *line == '\\';
    int found = parse_untagged(line + escaped, sum, path, error);
    if (found == 0)
        found = parse_tagged(line + escaped, sum, path, error);
    if (found != 1)
        return found;
    if (!**path)
        return FAIL(error, EINVAL, "the sum names no file");
    if (escaped)
        TRY(unescape(*path, error));
    return 1;
}

struct sums_file sums_file_over(char *text, size_t size)
{
    return (struct sums_file){lines_over(text, size)};
}

int sums_file_next(struct sums_file *file, struct expected_sum *sum, char **path,
                   struct error *error)
{
    char *line;
    int result = lines_next(&file->lines, &line, error);
    if (result == 0)
        return file->has_sums ? 0 : FAIL(error, EINVAL, "it holds no sums");
    if (result > 0 && (result = sum_parse(line, sum, path, error)) == 0)
        result = FAIL(error, EINVAL, "expected a sum and a file name");
    if (result < 0)
        return FAIL(error, EINVAL, "line %u: %s", file->lines.number, error->text);
    file->has_sums = true;
    return 1;
}

void sum_print(struct buffer *out, enum algorithm algorithm, const struct digest *digest,
               const char *path)
{
    if (strpbrk(path, "\\\n\r"))
        buffer_puts(out, "\\");
    buffer_puts(out, hex32(digest->bytes).text);
    buffer_puts(out, "  ");
    for (const char *end = path + strlen(path); path < end;) {
        size_t plain = 0;
        while ((uint8_t)path[plain] >= ' ' && (uint8_t)path[plain] < 0x80 && path[plain] != '\\')
            plain++;
        int length = plain ? (int)plain : utf8_length(path, (size_t)(end - path));
        if (length < 0 && algorithm == BLAKE3) /* b3sum replaces these; sha256sum does not */
            buffer_puts(out, "\xef\xbf\xbd");
        else if (strchr("\\\n\r", *path))
            buffer_puts(out, *path == '\n' ? "\\n" : *path == '\r' ? "\\r" : "\\\\");
        else
            buffer_add(out, path, (size_t)abs(length));
        path += abs(length);
    }
    buffer_puts(out, "\n");
}
