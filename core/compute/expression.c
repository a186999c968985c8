#include "core/compute/expression.h"

#include <inttypes.h>

#include "core/base/text.h"

static const struct {
    enum second_argument second;
    const char *form;
} functions[COLLECTIVE_COUNT] = {
    [OPCODE_ALL_REDUCE_SUM] = {NO_ARGUMENT, "(x)"},
    [OPCODE_ALL_REDUCE_MAX] = {NO_ARGUMENT, "(x)"},
    [OPCODE_ALL_GATHER] = {NUMBER_ARGUMENT, "(x,DIM)"},
    [OPCODE_REDUCE_SCATTER] = {NO_ARGUMENT, "(x)"},
    [OPCODE_BROADCAST] = {NUMBER_ARGUMENT, "(x,ROOT)"},
    [OPCODE_ALL_TO_ALL] = {TENSOR_ARGUMENT, "(x,counts)"},
};

struct parser {
    const char *at;
    struct let *let;
    size_t calls;
};

enum second_argument function_argument(enum opcode function)
{
    return functions[function].second;
}

bool is_let(const char *line)
{
    return (starts_with(line, "let ") || starts_with(line, "let\t")) && strchr(line, '=');
}

static bool take(struct parser *parser, char wanted)
{
    parser->at += strspn(parser->at, " \t");
    if (*parser->at != wanted)
        return false;
    parser->at += wanted != '\0';
    return true;
}

static char *trimmed(const char *start, const char *end)
{
    AUTO_FREE char *copy = duplicate(start, (size_t)(end - start));
    return format("%s", trim(copy));
}

static int check_stars(const char *name, struct error *error)
{
    return strchr(name, '*') != strrchr(name, '*')
               ? FAIL(error, EINVAL, "'%s' has more than one *", name)
               : 0;
}

static int parse_tensor(struct parser *parser, struct error *error)
{
    const char *close = strchr(parser->at, '}'), *colon = strchr(parser->at, ':');
    if (!close || !colon || colon > close)
        return FAIL(error, EINVAL,
                    "a tensor is written {JOB:NAME}, or {:NAME} for one of this job");
    struct term *term =
        PUSH(parser->let->terms,
             (struct term){TERM_TENSOR, trimmed(parser->at, colon), trimmed(colon + 1, close)});
    parser->at = close + 1;
    return check_stars(term->name, error);
}

static bool parse_number(struct parser *parser)
{
    char *end;
    int64_t number = strtoll(parser->at, &end, 10);
    if (end == parser->at)
        return false;
    PUSH(parser->let->terms, (struct term){TERM_NUMBER, .number = number});
    parser->at = end;
    return true;
}

static int find_function(struct parser *parser, struct error *error)
{
    size_t length = strspn(parser->at, "abcdefghijklmnopqrstuvwxyz0123456789_");
    AUTO_BUFFER known = {0};
    for (int i = 0; i < COLLECTIVE_COUNT; i++) {
        if (strlen(opcode_name(i)) == length && starts_with(parser->at, opcode_name(i))) {
            parser->at += length;
            return i;
        }
        buffer_printf(&known, "%s%s", i ? ", " : "", opcode_name(i));
    }
    return FAIL(error, EINVAL, "at '%.24s', expected a tensor {JOB:NAME} or one of %s", parser->at,
                known.data);
}

static int parse_value(struct parser *parser, struct error *error)
{
    if (++parser->calls > MAX_TERMS)
        return FAIL(error, EINVAL, "the expression is above the limit of %d terms", MAX_TERMS);
    if (take(parser, '{'))
        return parse_tensor(parser, error);
    int function = find_function(parser, error);
    TRY(function);
    enum second_argument second = functions[function].second;
    bool formed = take(parser, '(');
    if (formed)
        TRY(parse_value(parser, error));
    formed = formed && (second == NO_ARGUMENT || take(parser, ','));
    if (formed && second == TENSOR_ARGUMENT)
        TRY(parse_value(parser, error));
    if (!formed || (second == NUMBER_ARGUMENT && !parse_number(parser)) || !take(parser, ')'))
        return FAIL(error, EINVAL, "expected %s%s", opcode_name(function),
                    functions[function].form);
    PUSH(parser->let->terms, (struct term){TERM_CALL, .function = function});
    return 0;
}

int let_parse(const char *line, struct let *let, struct error *error)
{
    const char *equals = strchr(line, '=');
    struct parser parser = {equals + 1, let};
    let->name = trimmed(line + strlen("let"), equals);
    if (!*let->name)
        return FAIL(error, EINVAL, "expected let NAME = EXPRESSION");
    TRY(check_stars(let->name, error));
    TRY(parse_value(&parser, error));
    if (!take(&parser, '\0'))
        return FAIL(error, EINVAL,
                    "'%.24s' follows the expression, which can hold only tensors and collectives",
                    parser.at);
    bool starred = false;
    EACH (term, let->terms)
        starred |= term->kind == TERM_TENSOR && strchr(term->name, '*');
    if (starred != (strchr(let->name, '*') != NULL))
        return FAIL(error, EINVAL,
                    "a * must be in both the new name and an operand, or in neither");
    return 0;
}

void let_print(const struct let *let, struct buffer *out)
{
    buffer_printf(out, "let %s=", let->name);
    EACH (term, let->terms) {
        if (term->kind == TERM_TENSOR)
            buffer_printf(out, "{%s:%s}", term->job, term->name);
        else if (term->kind == TERM_NUMBER)
            buffer_printf(out, " %" PRId64, term->number);
        else
            buffer_printf(out, " %s", opcode_name(term->function));
    }
    buffer_puts(out, "\n");
}

void let_free(struct let *let)
{
    EACH (term, let->terms) {
        free(term->job);
        free(term->name);
    }
    free(let->terms.at);
    free(let->name);
}
