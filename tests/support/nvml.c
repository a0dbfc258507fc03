/* A stand-in for libnvidia-ml.so.1. A handle is a line of the description, plus 256 times one
   more than the slot for a MIG instance. `no_QUERY=CODE` makes a query fail. */
#include "description.h"

#include <fcntl.h>

#define GPU (handle & 255)
#define MIG (handle >> 8)
#define QUERY(name)                                                \
  if (number(GPU, "no_" name)) return number(GPU, "no_" name);     \
  if (number(GPU, "failing")) return number(GPU, "failing")
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };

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
  QUERY("memory_v2");
  memory->total = (MIG ? 10240 : number(GPU, "mib")) << 20;
  memory->used = number(GPU, "used") << 20;
  return 0;
}

struct first_memory { unsigned long long total, free, used; };

int nvmlDeviceGetMemoryInfo(intptr_t handle, struct first_memory *memory) {
  QUERY("memory");
  return memory->total = (MIG ? 10240 : number(GPU, "mib")) << 20, 0;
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

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
  return find(0, "version") ? text(0, "version", version) : (void)strcpy(version, "580.1.2"), 0;
}

/* What a process holds is the bytes that it has locked in the GPU's file: see vram.py. As from a
   real driver, its pid is then the one in the caller's namespace, and an unseen one is left out. */
struct process { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; };
struct listing { struct process processes[256]; unsigned count; };

static void list_locks(int file, off_t start, off_t end, struct listing *listing) {
  struct flock lock = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
  if (start >= end || fcntl(file, F_GETLK, &lock) || lock.l_type == F_UNLCK) return;
  if (lock.l_pid > 0)
    listing->processes[listing->count++] = (struct process){lock.l_pid, lock.l_len << 20};
  list_locks(file, start, lock.l_start, listing);
  list_locks(file, lock.l_start + lock.l_len, end, listing);
}

/* `names_threads`: the thread that started CUDA is listed, even once it has ended. Before 565,
   its memory is then 0, unless it is the process's first thread. */
static void name_thread(struct process *process) {
  char name[32];
  unsigned thread = process->pid;
  sprintf(name, "memory/thread.%u", process->pid);
  FILE *file = open_beside(name, "r");
  if (file) fscanf(file, "%u", &thread), fclose(file);
  if (thread != process->pid && find(0, "version") && number(0, "version") < 565) process->used = 0;
  process->pid = thread;
}

static int exists(const char *name) {
  FILE *file = open_beside(name, "r");
  return file && !fclose(file);
}

static int list_processes(intptr_t handle, unsigned *count, struct process *out) {
  if (number(0, "fragile")) {
    if (exists("memory/crash")) abort();
    while (exists("memory/hang")) usleep(10000);
  }
  static FILE *files[256][8];
  char name[32];
  sprintf(name, "memory/%d", (int)(GPU - 1 + 100 * MIG));
  FILE *file = files[GPU][MIG] = files[GPU][MIG] ?: open_beside(name, "r");
  FILE *looks = out || !file ? NULL : open_beside("memory/looks", "a");
  if (looks) fputc('.', looks), fclose(looks);
  struct listing listing = {.count = 0};
  if (file) list_locks(fileno(file), 0, INT64_MAX, &listing);
  unsigned room = *count;
  if ((*count = listing.count) > room) return INSUFFICIENT_SIZE;
  for (unsigned n = 0; n < listing.count; n++) {
    out[n] = listing.processes[n];
    if (number(0, "names_threads")) name_thread(&out[n]);
    out[n].pid += number(0, "pid_offset");
    if (find(0, "every_figure")) out[n].used = number(0, "every_figure");
  }
  return 0;
}

/* `only_graphics` and `only_mps` put a GPU's processes in those lists, and in no other. */
int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned *count, struct process *out) {
  QUERY("processes");
  int is_elsewhere = number(GPU, "only_graphics") || number(GPU, "only_mps");
  return is_elsewhere ? *count = 0 : list_processes(handle, count, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(intptr_t handle, unsigned *count, struct process *out) {
  int has_them = number(GPU, "only_graphics") || number(GPU, "also_graphics");
  return has_them ? list_processes(handle, count, out) : (*count = 0);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(intptr_t handle, unsigned *count,
                                               struct process *out) {
  return number(GPU, "only_mps") ? list_processes(handle, count, out) : (*count = 0);
}
