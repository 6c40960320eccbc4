struct Ray { float3 origin; float3 direction; };
RWByteAddressBuffer counters;
static const float weights[3] = { 0.25, 0.5, 0.25 };

float3 along(Ray ray, float t) { return ray.origin + ray.direction * t; }

export float blur(float3 taps, uint centre) {
  float sum = 0;
  for (uint i = 0; i < 3; i++) sum += taps[i] * weights[(i + centre) % 3];
  return sum;
}

export void advance(inout Ray ray, float t, out uint before) {
  ray.origin = along(ray, t);
  counters.InterlockedAdd(0, 1, before);
}

[shader("compute")] [numthreads(1, 1, 1)]
void count(uint index : SV_GroupIndex) {
  uint64_t wide = uint64_t(index) << 33;
  counters.Store(4, uint(wide >> 32) + uint(blur(float3(index, 1, 2), index)));
}
