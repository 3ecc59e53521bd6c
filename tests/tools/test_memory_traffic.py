from tools.memory_traffic import bytes_moved

HLO = """
%read (table: f32[100,8], at: s32[]) -> bf16[10,8] {
  %table = f32[100,8]{1,0} parameter(0)
  %at = s32[] parameter(1)
  %rows = f32[10,8]{1,0} dynamic-slice(%table, %at, %at), dynamic_slice_sizes={10,8}
  ROOT %narrow = bf16[10,8]{1,0} convert(%rows)
}

%body (state: (f32[100,8], s32[])) -> (f32[100,8], s32[]) {
  %state = (f32[100,8]{1,0}, s32[]) parameter(0)
  %whole = f32[100,8]{1,0} get-tuple-element(%state), index=0
  %index = s32[] get-tuple-element(%state), index=1
  %block = bf16[10,8]{1,0} fusion(%whole, %index), kind=kLoop, calls=%read
  %result = f32[10,8]{1,0} custom-call(%block), custom_call_target="kernel"
  %written = f32[100,8]{1,0} dynamic-update-slice(%whole, %result, %index, %index)
  ROOT %next = (f32[100,8]{1,0}, s32[]) tuple(%written, %index)
}

ENTRY %main (first: (f32[100,8], s32[])) -> f32[100,8] {
  %first = (f32[100,8]{1,0}, s32[]) parameter(0)
  %loop = (f32[100,8]{1,0}, s32[]) while(%first), body=%body, backend_config={"known_trip_count":{"n":"10"}}
  %last = f32[100,8]{1,0} get-tuple-element(%loop), index=0
  ROOT %copied = f32[100,8]{1,0} copy(%last)
}
"""


def test_slices_updates_and_loops_count_what_they_touch():
    read, kernel, write, copy = 320 + 4 + 160, 160 + 320, 320 + 4 + 320, 2 * 3200
    assert bytes_moved(HLO) == 10 * (read + kernel + write) + copy
