// Under -DGGML_PAGED=OFF, llama.cpp's drafters stay as they are.
#pragma once
