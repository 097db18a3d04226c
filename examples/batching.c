// Does continuous batching through libllama: a prompt joins the batch as soon as a sequence is free. The only
// difference from a stock llama.cpp program is that ggml_paged_llama_init makes the context.
//
//   batching MODEL.gguf "first prompt" "second prompt" ...
#include "ggml_paged/llama.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SEQUENCES = 2, MAX_PROMPT = 256, NEW_TOKENS = 16 };

struct sequence {
    int prompt; // This is the prompt's index, or -1 if the sequence is free.
    llama_token tokens[MAX_PROMPT + NEW_TOKENS];
    int prompt_length, length, computed;
    int row; // The sequence's last token is in this row of the batch.
};

static void require(bool holds, const char * otherwise) {
    if (!holds) {
        fprintf(stderr, "%s\n", otherwise);
        exit(1);
    }
}

static void start(struct sequence * sequence, const struct llama_vocab * vocab, int prompt, const char * text) {
    const int length = llama_tokenize(vocab, text, (int32_t)strlen(text), sequence->tokens, MAX_PROMPT, true, true);
    require(length > 0, "a prompt is empty or too long");
    sequence->prompt = prompt;
    sequence->prompt_length = sequence->length = length;
    sequence->computed = 0;
}

// Adds the tokens that are not computed yet: the whole prompt for prefill, or the last sampled token for decode.
static void add_to_batch(struct sequence * sequence, llama_seq_id id, struct llama_batch_ext * batch) {
    for (; sequence->computed < sequence->length; ++sequence->computed) {
        sequence->row = llama_batch_ext_add_token(batch, id, sequence->tokens[sequence->computed]);
        llama_batch_ext_set_pos(batch, sequence->row, &sequence->computed);
    }
    llama_batch_ext_set_output_logits(batch, sequence->row, true);
}

static void print(const struct sequence * sequence, const struct llama_vocab * vocab) {
    char text[NEW_TOKENS * 256];
    const int bytes = llama_detokenize(vocab, sequence->tokens + sequence->prompt_length,
                                       sequence->length - sequence->prompt_length, text, sizeof(text), false, false);
    printf("%d: ", sequence->prompt);
    for (int i = 0; i < bytes; ++i) {
        putchar(iscntrl((unsigned char)text[i]) ? ' ' : text[i]); // Keep escape codes from the terminal.
    }
    putchar('\n');
}

int main(int argc, char ** argv) {
    require(argc > 2, "usage: batching MODEL.gguf PROMPT...");
    llama_backend_init();
    struct llama_model * model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model != NULL, "cannot load the model");
    const struct llama_vocab * vocab = llama_model_get_vocab(model);

    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = SEQUENCES * (MAX_PROMPT + NEW_TOKENS);
    params.n_seq_max = SEQUENCES;
    struct ggml_paged_llama_params paged;
    ggml_paged_llama_defaults(&paged, sizeof(paged));
    paged.enabled = true;
    struct llama_context * context = ggml_paged_llama_init(model, params, &paged);
    require(context != NULL, ggml_paged_last_error());

    struct llama_sampler * greedy = llama_sampler_init_greedy();
    struct llama_batch_ext * batch = llama_batch_ext_init(context);
    struct sequence sequences[SEQUENCES];
    for (int id = 0; id < SEQUENCES; ++id) {
        sequences[id].prompt = -1;
    }
    for (int prompts = argc - 2, started = 0, finished = 0; finished < prompts;) {
        llama_batch_ext_clear(batch);
        for (int id = 0; id < SEQUENCES; ++id) {
            if (sequences[id].prompt < 0 && started < prompts) {
                start(&sequences[id], vocab, started, argv[2 + started]);
                ++started;
            }
            if (sequences[id].prompt >= 0) {
                add_to_batch(&sequences[id], id, batch);
            }
        }
        require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "cannot compute the batch");
        for (int id = 0; id < SEQUENCES; ++id) {
            struct sequence * sequence = &sequences[id];
            if (sequence->prompt < 0) {
                continue;
            }
            const llama_token token = llama_sampler_sample(greedy, context, sequence->row);
            sequence->tokens[sequence->length++] = token;
            if (llama_vocab_is_eog(vocab, token) || sequence->length == sequence->prompt_length + NEW_TOKENS) {
                print(sequence, vocab);
                llama_memory_seq_rm(llama_get_memory(context), id, -1, -1); // Removing the sequence frees its blocks.
                sequence->prompt = -1;
                ++finished;
            }
        }
    }

    llama_batch_ext_free(batch);
    llama_sampler_free(greedy);
    llama_free(context);
    llama_model_free(model);
    return 0;
}
