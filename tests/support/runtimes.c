/* Stand-ins for CUDA, HIP and Level Zero, which read their masks by the vendors' rules and share
   no code with accelshard. A device is a line of the description, in the runtime's own order.
   The driver's line can make it misbehave: `backwards`, `ignores_mask`, `init`, `crash`, `gated`. */
#include "description.h"

#include <strings.h>

enum { NO_DEVICE = 100, INVALID_CONTEXT = 201, ZE_UNINITIALIZED = 0x78000001, ZE_INVALID = 0x78000004 };
static int shown[80], shown_count;

static int start(const char *description) {
  load(description);
  puts("a vendor library's chatter"), fflush(stdout);
  FILE *starts = open_beside("starts", "a");
  if (starts) fputc('.', starts), fclose(starts);
  if (number(0, "crash")) fputs("the runtime's last words\n", stderr), abort();
  while (number(0, "gated") && !open_beside("gate", "r")) usleep(10000);
  for (shown_count = 0; shown_count < device_count; shown_count++)
    shown[shown_count] = number(0, "backwards") ? device_count - shown_count : shown_count + 1;
  return number(0, "init");
}

static const char *mask(const char *name) { return number(0, "ignores_mask") ? NULL : getenv(name); }

/* The place in `shown` of the one device that an index or a UUID's prefix names, or -1. */
static int place_of(const char *entry) {
  char *end, uuid[64];
  int place = strtol(entry, &end, 10), matches = 0;
  if (end != entry) return place >= 0 && place < shown_count ? place : -1;
  for (int n = 0; *entry && n < shown_count; n++) {
    text(shown[n], "uuid", uuid);
    if (!strncasecmp(uuid, entry, strlen(entry))) place = n, matches++;
  }
  return matches == 1 ? place : -1;
}

/* The list gives the order, and ends at its first bad entry. */
static void narrow(const char *list) {
  if (!list) return;
  int kept[80], count = 0, place;
  char *rest = strdup(list), *entry;
  while ((entry = strsep(&rest, ",")) && (place = place_of(entry)) >= 0) kept[count++] = shown[place];
  memcpy(shown, kept, sizeof kept), shown_count = count;
}

static int fastest_first(const void *a, const void *b) {
  int one = *(int *)a, other = *(int *)b;
  return number(other, "speed") - number(one, "speed") ?: one - other;
}

int cuInit(unsigned flags) {
  int error = start("cuda.txt");
  if (strcmp(getenv("CUDA_DEVICE_ORDER") ?: "", "PCI_BUS_ID"))
    qsort(shown, shown_count, sizeof *shown, fastest_first);
  narrow(mask("CUDA_VISIBLE_DEVICES"));
  return error ?: shown_count ? 0 : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuDeviceGetCount(int *count) { return *count = shown_count, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }

/* A primary context exists once it has been retained, and keeps the error of a failed kernel. */
static int retained[80], sticky[80];
static __thread int *current;

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  return *active = retained[device] > 0, 0;
}
int cuDevicePrimaryCtxRetain(int **context, int device) {
  return retained[device]++, *context = sticky + device, 0;
}
int cuDevicePrimaryCtxRelease_v2(int device) { return retained[device]--, 0; }
int cuCtxSetCurrent(int *context) { return current = context, 0; }
int cuCtxSynchronize(void) { return current ? *current : INVALID_CONTEXT; }
int launch_kernel(int error) { return *current = *current ?: error; }

int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
  char uuid[64], *digits = uuid + 4;
  text(shown[device], "uuid", uuid);
  for (int n = 0; n < 16; n++, digits += 2) sscanf(digits += *digits == '-', "%2hhx", bytes + n);
  return 0;
}

int cuDeviceGetPCIBusId(char *id, int size, int device) {
  return snprintf(id, size, "0000:%02llX:00.0", number(shown[device], "bus")), 0;
}

int hipInit(unsigned flags) {
  int error = start("hip.txt");
  narrow(mask("ROCR_VISIBLE_DEVICES"));
  narrow(mask("HIP_VISIBLE_DEVICES") ?: mask("CUDA_VISIBLE_DEVICES"));
  return error ?: shown_count ? 0 : NO_DEVICE;
}

int hipRuntimeGetVersion(int *version) { return *version = number(0, "version") ?: 60443482, 0; }
int hipGetDeviceCount(int *count) { return *count = shown_count, 0; }

int hipDeviceGetPCIBusId(char *id, int size, int device) {
  int version, at = number(shown[device], "location"), domain = number(shown[device], "domain");
  hipRuntimeGetVersion(&version);
  int function = version < 60200000 ? 0 : at & 7;
  return snprintf(id, size, "%04x:%02x:%02x.%x", domain, at >> 8, at >> 3 & 31, function), 0;
}

/* For Level Zero a line is a tile. Its handle is that line, or 256 more for its whole card. */
static int is_composite(void) {
  return !strcmp(getenv("ZE_FLAT_DEVICE_HIERARCHY") ?: "COMPOSITE", "COMPOSITE");
}

/* It filters without reordering, skips bad entries, and shows all if it is empty. */
int zeInit(unsigned flags) {
  int error = start("ze.txt"), count = 0, card = -1, bus = -1;
  char list[256], flat[16], whole[16], tile[32];
  snprintf(list, sizeof list, ",%s,", mask("ZE_AFFINITY_MASK") ?: "");
  for (int n = 0; n < shown_count; n++) {
    card += number(shown[n], "bus") != bus, bus = number(shown[n], "bus");
    sprintf(flat, ",%d,", n), sprintf(whole, ",%d,", card);
    sprintf(tile, ",%d.%lld,", card, number(shown[n], "tile"));
    int named = is_composite() ? strstr(list, whole) || strstr(list, tile) : !!strstr(list, flat);
    if (named || !strcmp(list, ",,")) shown[count++] = shown[n];
  }
  return error ?: (shown_count = count) ? 0 : ZE_UNINITIALIZED;
}

static int give(intptr_t *handles, unsigned count, unsigned *room, intptr_t *out) {
  if (out) memcpy(out, handles, *room * sizeof *out);
  return *room = count, 0;
}

static unsigned tiles_beside(int line, intptr_t *tiles) {
  unsigned count = 0;
  for (int n = 0; n < shown_count; n++)
    if (number(shown[n], "bus") == number(line, "bus")) tiles[count++] = shown[n];
  return count;
}

int zeDriverGet(unsigned *count, intptr_t *out) { return give(&(intptr_t){1}, 1, count, out); }

int zeDeviceGet(intptr_t driver, unsigned *room, intptr_t *out) {
  intptr_t devices[80], tiles[80];
  unsigned count = 0;
  for (int n = 0; n < shown_count; n++)
    if (!is_composite() || tiles_beside(shown[n], tiles) == 1) devices[count++] = shown[n];
    else if (tiles[0] == shown[n]) devices[count++] = shown[n] + 256;
  return give(devices, count, room, out);
}

int zeDeviceGetSubDevices(intptr_t device, unsigned *room, intptr_t *out) {
  intptr_t tiles[80];
  return give(tiles, device > 255 ? tiles_beside(device & 255, tiles) : 0, room, out);
}

struct properties {
  unsigned stype; void *next;
  unsigned type, vendor, device, flags, subdevice, clock; uint64_t largest_allocation;
  unsigned contexts, priority, threads, simd, units, subslices, slices; uint64_t timer;
  unsigned timestamp_bits, kernel_timestamp_bits; unsigned char uuid[16]; char name[256];
};

int zeDeviceGetProperties(intptr_t device, struct properties *out) {
  if (out->stype != 3) return ZE_INVALID;
  *out = (struct properties){.stype = 3, .type = 1, .vendor = 0x8086};
  if (device < 256 && find(device, "tile")) out->uuid[15] = number(device, "tile") + 1;
  return 0;
}

struct pci { unsigned stype; void *next; unsigned domain, bus, device, function; int64_t speed[2]; };

int zeDevicePciGetPropertiesExt(intptr_t device, struct pci *out) {
  if (out->stype != 0x10008) return ZE_INVALID;
  return *out = (struct pci){.stype = 0x10008, .bus = number(device & 255, "bus")}, 0;
}
