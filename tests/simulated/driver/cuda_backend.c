/* Makes a loadable plug-in of conda-forge's linked CUDA backend. */
void *ggml_backend_cuda_reg(void);
void *ggml_backend_init(void) { return ggml_backend_cuda_reg(); }
