// Completes several prompts at once with the engine.
//
//   generate MODEL.gguf "first prompt" "second prompt" ...
#include "ggml_paged/engine.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(enum ggml_paged_status status) {
    if (status != GGML_PAGED_OK) {
        fprintf(stderr, "%s\n", ggml_paged_last_error());
        exit(1);
    }
}

static void submit(struct ggml_paged_engine * engine, const char * prompt) {
    struct ggml_paged_engine_request request;
    ggml_paged_engine_request_defaults(&request, sizeof(request));
    check(ggml_paged_engine_tokenize(engine, prompt, strlen(prompt), &request.prompt, &request.prompt_length));
    int64_t id;
    check(ggml_paged_engine_submit(engine, &request, &id));
}

// Prints the next finished request's text. Returns false if no result is waiting.
static bool print_result(struct ggml_paged_engine * engine) {
    struct ggml_paged_result result;
    bool found;
    check(ggml_paged_engine_take_result(engine, &result, sizeof(result), &found));
    if (found) {
        const char * text;
        size_t bytes;
        check(ggml_paged_engine_detokenize(engine, result.tokens, result.length, &text, &bytes));
        printf("%d: ", (int)result.request);
        for (size_t i = 0; i < bytes; ++i) {
            putchar(iscntrl((unsigned char)text[i]) ? ' ' : text[i]); // Keep escape codes from the terminal.
        }
        printf("\n");
    }
    return found;
}

int main(int argc, char ** argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s MODEL.gguf PROMPT...\n", argv[0]);
        return 1;
    }
    struct ggml_paged_engine_params params;
    ggml_paged_engine_defaults(&params, sizeof(params));
    params.model_path = argv[1];
    ggml_paged_engine_set_quiet(true);
    struct ggml_paged_engine * engine;
    check(ggml_paged_engine_create(&params, &engine));

    for (int i = 2; i < argc; ++i) {
        submit(engine, argv[i]);
    }
    for (int unfinished = argc - 2; unfinished > 0;) {
        check(ggml_paged_engine_step(engine));
        while (print_result(engine)) {
            --unfinished;
        }
    }
    ggml_paged_engine_free(engine);
    return 0;
}
