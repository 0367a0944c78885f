/* A stand-in for NVIDIA's libnvidia-ml.so.1, with the calls that Ray's agent makes.
 * stand_in_cards.py builds it, and writes the file from which it takes its readings.
 *
 * STAND_IN_MODEL names the cards' model, and STAND_IN_CARDS names the file. The file is read at
 * every nvmlInit, which Ray calls for each sample. Its lines:
 *   gpu  PERCENT USED_MIB TOTAL_MIB WATTS   a card; cards are numbered in the order of their lines
 *   mig  USED_MIB TOTAL_MIB                 a slice of the card above it
 *   proc PID MIB PERCENT                    a process on the card or slice above it
 * A PERCENT of -1 means "not supported". A card with a TOTAL_MIB of 0 has fallen off the bus.
 * Without the file, nvmlInit fails with "unknown error".
 */
#include <stdio.h>
#include <stdlib.h>

enum { OK = 0, BAD_ARGUMENT = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, LOST = 15, UNKNOWN = 999, MAX = 64 };
typedef unsigned long long u64;
typedef struct { unsigned pid, mib; int percent; } Process;
typedef struct Device { int percent; unsigned used, total, watts, slices, processes; struct Device *slice[8]; Process process[MAX]; } Device;
typedef struct { unsigned pid; u64 bytes; unsigned instance[2]; } Running;
typedef struct { u64 time; unsigned pid, sm, others[5]; } Sample;
typedef struct { unsigned version, count; u64 since; Sample *samples; } Samples;

static Device devices[MAX], *cards[MAX];
static unsigned card_count;

int nvmlInitWithFlags(unsigned flags) {
  const char *path = getenv("STAND_IN_CARDS");
  FILE *file = path ? fopen(path, "r") : NULL;
  if (!file) return UNKNOWN;
  char line[200];
  unsigned count = card_count = 0;
  while (count < MAX && fgets(line, sizeof line, file)) {
    Device d = {.percent = -1}, *card = card_count ? cards[card_count - 1] : NULL;
    Process p;
    if (sscanf(line, "gpu %d %u %u %u", &d.percent, &d.used, &d.total, &d.watts) == 4)
      *(cards[card_count++] = &devices[count++]) = d;
    else if (card && card->slices < 8 && sscanf(line, "mig %u %u", &d.used, &d.total) == 2)
      *(card->slice[card->slices++] = &devices[count++]) = d;
    else if (card && devices[count - 1].processes < MAX && sscanf(line, "proc %u %u %d", &p.pid, &p.mib, &p.percent) == 3)
      devices[count - 1].process[devices[count - 1].processes++] = p;
  }
  fclose(file);
  return OK;
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "570.0"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = card_count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Device **d) { return i < card_count ? (*d = cards[i], OK) : BAD_ARGUMENT; }
int nvmlDeviceGetName(Device *d, char *text, unsigned size) { snprintf(text, size, "NVIDIA %s STAND-IN", getenv("STAND_IN_MODEL")); return OK; }
int nvmlDeviceGetUUID(Device *d, char *text, unsigned size) { snprintf(text, size, "GPU-standin-%d", (int)(d - devices)); return OK; }
int nvmlDeviceGetPowerUsage(Device *d, unsigned *milliwatts) { *milliwatts = d->watts * 1000; return OK; }
int nvmlDeviceGetTemperature(Device *d, int sensor, unsigned *celsius) { *celsius = 40; return OK; }
int nvmlDeviceGetMigMode(Device *d, unsigned *now, unsigned *next) { *now = *next = d->slices > 0; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(Device *d, unsigned *count) { *count = 8; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned i, Device **slice) { return i < d->slices ? (*slice = d->slice[i], OK) : NOT_FOUND; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *d, unsigned *count, Running *out) { *count = 0; return OK; }

int nvmlDeviceGetMemoryInfo(Device *d, u64 total_free_used[3]) {
  total_free_used[0] = (u64)d->total << 20;
  total_free_used[1] = (u64)(d->total - d->used) << 20;
  total_free_used[2] = (u64)d->used << 20;
  return d->total ? OK : LOST;
}
int nvmlDeviceGetUtilizationRates(Device *d, unsigned gpu_memory[2]) {
  gpu_memory[0] = gpu_memory[1] = d->percent;
  return d->percent < 0 || d->slices ? UNSUPPORTED : OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device *d, unsigned *count, Running *out) {
  unsigned room = *count;
  *count = d->processes;
  if (room < d->processes) return TOO_SMALL;
  for (unsigned i = 0; i < d->processes; i++) out[i] = (Running){d->process[i].pid, (u64)d->process[i].mib << 20};
  return OK;
}
/* Older versions of Ray ask for these. */
int nvmlDeviceGetComputeRunningProcesses_v2(Device *d, unsigned *count, Running *out) { return nvmlDeviceGetComputeRunningProcesses_v3(d, count, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v2(Device *d, unsigned *count, Running *out) { *count = 0; return OK; }
/* Only processes that did some work have a sample. */
int nvmlDeviceGetProcessesUtilizationInfo(Device *d, Samples *out) {
  unsigned room = out->count;
  out->count = 0;
  for (Process *p = d->process; p < d->process + d->processes; p++)
    if (p->percent > 0 && out->count++ < room) out->samples[out->count - 1] = (Sample){0, p->pid, p->percent};
  return !out->count ? NOT_FOUND : out->count > room ? TOO_SMALL : OK;
}
