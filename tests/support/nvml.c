/* A stand-in for libnvidia-ml.so.1. A handle is a line of the description, plus 256 times one
   more than the slot for a MIG instance. `no_QUERY=CODE` makes a query fail. */
#include "description.h"

#define GPU (handle & 255)
#define MIG (handle >> 8)
#define QUERY(name)                                                \
  if (number(GPU, "no_" name)) return number(GPU, "no_" name);     \
  if (number(GPU, "failing")) return number(GPU, "failing")
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6 };

int nvmlInitWithFlags(unsigned flags) {
  load("nvml.txt");
  FILE *calls = open_beside("calls", "a");
  if (calls) fputc('.', calls), fclose(calls);
  puts("a vendor library's chatter"), fflush(stdout);
  if (number(0, "crash")) fputs("the driver's last words\n", stderr), abort();
  while (number(0, "hang")) pause();
  while (number(0, "gated") && !open_beside("gate", "r")) usleep(10000);
  return number(0, "init");
}

const char *nvmlErrorString(int code) { return "stand-in error"; }

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = device_count, 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) {
  return *handle = index + 1, number(index + 1, "no_handle");
}

int nvmlDeviceGetUUID(intptr_t handle, char *uuid, unsigned size) {
  QUERY("uuid");
  text(GPU, "uuid", uuid);
  if (MIG) memcpy(uuid, "MIG", 3), uuid[5] = '0' + MIG;
  return 0;
}

int nvmlDeviceGetName(intptr_t handle, char *name, unsigned size) {
  QUERY("name");
  text(GPU, "name", name);
  if (MIG) strcat(name, " MIG 1g.10gb");
  return 0;
}

struct pci { char legacy[16]; unsigned domain, bus, device; };

int nvmlDeviceGetPciInfo_v3(intptr_t handle, struct pci *pci) {
  QUERY("pci");
  return pci->domain = number(GPU, "domain"), pci->bus = number(GPU, "bus"), 0;
}

int nvmlDeviceGetCudaComputeCapability(intptr_t handle, int *major, int *minor) {
  QUERY("capability");
  return *major = number(GPU, "sm") / 10, *minor = number(GPU, "sm") % 10, 0;
}

struct memory { unsigned version; unsigned long long total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo_v2(intptr_t handle, struct memory *memory) {
  QUERY("memory");
  memory->total = (MIG ? 10240 : number(GPU, "mib")) << 20;
  memory->used = number(GPU, "used") << 20;
  return 0;
}

int nvmlDeviceGetComputeMode(intptr_t handle, int *mode) {
  QUERY("mode");
  return *mode = number(GPU, "mode"), 0;
}

int nvmlDeviceGetRemappedRows(intptr_t handle, unsigned *corrected, unsigned *uncorrected,
                              unsigned *pending, unsigned *failed) {
  QUERY("rows");
  *corrected = *pending = number(GPU, "corrected"), *failed = number(GPU, "remap_failed");
  return 0;
}

struct field { unsigned id, scope; long long time, latency; int type, status; unsigned value; };

int nvmlDeviceGetFieldValues(intptr_t handle, int count, struct field *field) {
  QUERY("fields");
  field->status = field->id == 230 ? 0 : NOT_SUPPORTED;
  return field->value = number(GPU, "recovery"), 0;
}

int nvmlDeviceGetP2PStatus(intptr_t handle, intptr_t peer, int capability, int *status) {
  QUERY("p2p");
  int linked = number(GPU, "nvlink") && number(GPU, "nvlink") == number(peer, "nvlink");
  return *status = capability == 2 && linked ? 0 : 5, 0;
}

/* `mig` has a bit for each slot that holds an instance. */
int nvmlDeviceGetMigMode(intptr_t handle, unsigned *current, unsigned *pending) {
  return *current = *pending = 1, find(GPU, "mig") ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(intptr_t handle, unsigned *count) { return *count = 7, 0; }

int nvmlDeviceGetMigDeviceHandleByIndex(intptr_t handle, unsigned slot, intptr_t *instance) {
  return *instance = handle + 256 * (slot + 1), number(GPU, "mig") >> slot & 1 ? 0 : NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(intptr_t handle, unsigned *id) {
  return *id = number(GPU, "one_gpu_instance") ? 1 : MIG, 0;
}
