// Four residual streams, for the few rows of a decode step: one launch writes them, and the next reads them.
#include "streams/read.cuh"
#include "streams/write.cuh"

extern "C" const char* moray_ready() {
  TRY(ready(streams::write, sizeof(streams::WriteShared)));
  return ready(streams::read, 32 * sizeof(float));
}

extern "C" const char* moray_streams(const streams::Call* call, void* stream) {
  const int blocks = call->hidden / streams::SHARE * ceil_div(call->rows, call->groups * streams::GROUP_ROWS);
  const Grid writers{blocks, 32 * streams::QUARTERS * call->groups, sizeof(streams::WriteShared)};
  TRY(launch(streams::write, writers, stream, *call));
  return launch(streams::read, {call->rows, round_up(call->hidden / 8, 32) + 32, 32 * sizeof(float)}, stream, *call);
}
