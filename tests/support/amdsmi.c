/* A stand-in for libamd_smi.so. A handle is a line of the description. Every other symbol is
   generated, and answers "not supported". */
#include "description.h"

int amdsmi_init(uint64_t flags) { return load("amdsmi.txt"), number(0, "init"); }

int amdsmi_get_socket_handles(unsigned *count, intptr_t *sockets) {
  for (int n = 0; sockets && n < device_count; n++) sockets[n] = n + 1;
  return *count = device_count, 0;
}

int amdsmi_get_processor_handles(intptr_t socket, unsigned *count, intptr_t *handles) {
  if (handles) *handles = socket;
  return *count = 1, 0;
}

int amdsmi_get_gpu_device_bdf(intptr_t gpu, uint64_t *bdf) {
  return *bdf = number(gpu, "domain") << 16 | number(gpu, "location"), 0;
}

int amdsmi_get_gpu_asic_info(intptr_t gpu, char *market_name) {
  return find(gpu, "name") ? text(gpu, "name", market_name), 0 : 2;
}

int amdsmi_get_gpu_memory_total(intptr_t gpu, int kind, uint64_t *bytes) {
  return *bytes = number(gpu, "mib") << 20, find(gpu, "mib") ? 0 : 2;
}

int amdsmi_get_gpu_memory_usage(intptr_t gpu, int kind, uint64_t *bytes) {
  return *bytes = number(gpu, "used") << 20, 0;
}

int amdsmi_get_gpu_total_ecc_count(intptr_t gpu, uint64_t *counts) {
  return counts[0] = number(gpu, "corrected"), counts[1] = number(gpu, "uncorrected"), 0;
}
