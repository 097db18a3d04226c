// Loading this library adds ggml-vulkan's devices to a program that was built without them.
#include <ggml-backend.h>
#include <ggml-vulkan.h>

__attribute__((constructor)) static void register_vulkan(void) {
    ggml_backend_register(ggml_backend_vk_reg());
}
