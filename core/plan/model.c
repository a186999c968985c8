#include "core/plan/model.h"

#include "core/base/json.h"
#include "core/base/text.h"

/* Python writes NaN and Infinity, which are not JSON. No value that is read here can be one. */
static void blank_non_finite(char *text)
{
    static const char *const words[] = {"Infinity", "NaN"};
    for (size_t i = 0; i < COUNT(words); i++)
        for (char *at = text; (at = strstr(at, words[i]));)
            *(char *)memset(at, ' ', strlen(words[i])) = '0';
}

int model_parse(const char *text, size_t size, struct model *model, struct error *error)
{
    AUTO_FREE char *copy = duplicate(text, size);
    blank_non_finite(copy);
    json_error_t problem;
    json_auto_t *config = json_loads(skip_byte_order_mark(copy), 0, &problem);
    if (!config)
        return FAIL(error, EINVAL, "not valid JSON: line %d: %s", problem.line, problem.text);
    const json_t *inner = json_object_get(config, "text_config");
    const json_t *language = json_is_object(inner) ? inner : config;
    const json_t *block =
        json_object_get(json_object_get(config, "quantization_config"), "weight_block_size");
    *model = (struct model){
        .known = true,
        .untied = json_is_false(json_object_get(config, "tie_word_embeddings")),
        .heads = json_u64_at(language, "num_attention_heads"),
        .kv_heads = json_u64_at(language, "num_key_value_heads"),
    };
    SET_TEXT(model->type, "%s",
             json_text_at(*json_text_at(language, "model_type") ? language : config, "model_type"));
    if (!model->kv_heads)
        model->kv_heads = model->heads;
    if (model->heads > UINT32_MAX || model->kv_heads > model->heads)
        return FAIL(error, EINVAL, "its numbers of attention and key-value heads make no sense");
    for (size_t i = 0; i < 2; i++)
        model->scale_block[i] = (uint64_t)json_integer_value(json_array_get(block, i));
    return 0;
}

bool is_other_modality(const char *name)
{
    return strstr(name, "vision_") || strstr(name, "visual.") || strstr(name, "audio_") ||
           strstr(name, "multi_modal");
}
