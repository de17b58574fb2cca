// The kernels of batch2.gk, one thread to an iteration. Nothing is tuned.
#define K extern "C" __global__ void
#define R __restrict__
#define X (int)(blockIdx.x * blockDim.x + threadIdx.x)
#define Y (int)(blockIdx.y * blockDim.y + threadIdx.y)

#define LONGEST 256

K bilateral(const float* R image, float* R out, int radius, float space, float tone, int h, int w) {
  int j = X, i = Y;
  if (i >= h || j >= w) return;
  float total = 0, weights = 0;
  for (int a = -radius; a <= radius; a++)
    for (int b = -radius; b <= radius; b++) {
      float p = image[min(max(i + a, 0), h - 1) * w + min(max(j + b, 0), w - 1)];
      float d = p - image[i * w + j], weight = expf(-(a * a + b * b) * space - d * d * tone);
      total += weight * p;
      weights += weight;
    }
  out[i * w + j] = total / weights;
}

K bellman_ford(const int* R start, const int* R source, const float* R length,
               const float* R distance, float* R next, int* R changed, int n) {
  int v = X;
  if (v >= n) return;
  float best = distance[v];
  for (int k = start[v]; k < start[v + 1]; k++) best = fminf(best, distance[source[k]] + length[k]);
  next[v] = best;
  if (best < distance[v]) atomicAdd(changed, 1);
}

K binomial_tree(const float* R spot, const float* R strike, float* R price, int steps, float up,
                float p, float discount, int n) {
  int i = X;
  if (i >= n) return;
  float value[LONGEST];
  for (int j = 0; j <= steps; j++)
    value[j] = fmaxf(strike[i] - spot[i] * powf(up, 2 * j - steps), 0.f);
  for (int t = steps - 1; t >= 0; t--) {
    float s = spot[i] * powf(up, -t);
    for (int j = 0; j <= t; j++) {
      value[j] = fmaxf(discount * (p * value[j + 1] + (1 - p) * value[j]), strike[i] - s);
      s *= up * up;
    }
  }
  price[i] = value[0];
}

K coulomb(const float4* R atoms, float* R potential, float spacing, int m, int b, int c) {
  int k = X, j = Y, i = blockIdx.z;
  if (j >= b || k >= c) return;
  float total = 0;
  for (int t = 0; t < m; t++) {
    float4 atom = atoms[t];
    float dx = i * spacing - atom.x, dy = j * spacing - atom.y, dz = k * spacing - atom.z;
    total += atom.w / sqrtf(dx * dx + dy * dy + dz * dz);
  }
  potential[(i * b + j) * c + k] = total;
}

// Row k and column k do not change in round k, so this can work in place.
K floyd_warshall(int* d, int k, int n) {
  int j = X, i = Y;
  if (i < n && j < n) d[i * n + j] = min(d[i * n + j], d[i * n + k] + d[k * n + j]);
}

K tridiagonal(const double* R lower, const double* R middle, const double* R upper,
              const double* R rhs, double* R x, int n, int m) {
  int s = X;
  if (s >= m) return;
  double c[LONGEST];
  c[0] = upper[s] / middle[s];
  x[s] = rhs[s] / middle[s];
  for (int i = 1; i < n; i++) {
    int at = i * m + s;
    double pivot = middle[at] - lower[at] * c[i - 1];
    c[i] = upper[at] / pivot;
    x[at] = (rhs[at] - lower[at] * x[at - m]) / pivot;
  }
  for (int i = n - 2; i >= 0; i--) x[i * m + s] -= c[i] * x[(i + 1) * m + s];
}

__device__ float3 minus(float3 a, float3 b) { return make_float3(a.x - b.x, a.y - b.y, a.z - b.z); }
__device__ float dot(float3 a, float3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
__device__ float3 cross(float3 a, float3 b) {
  return make_float3(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x);
}

K ray_triangles(const float3* R origin, const float3* R direction, const float3* R corners,
                int* R hit, int n, int m) {
  int i = X;
  if (i >= n) return;
  float closest = 3.4e38f;
  int which = -1;
  for (int k = 0; k < m; k++) {
    float3 first = corners[3 * k];
    float3 e1 = minus(corners[3 * k + 1], first), e2 = minus(corners[3 * k + 2], first);
    float3 p = cross(direction[i], e2), s = minus(origin[i], first);
    float inverse = 1 / dot(e1, p), u = dot(s, p) * inverse;
    if (u < 0 || u > 1) continue;
    float3 q = cross(s, e1);
    float v = dot(direction[i], q) * inverse, t = dot(e2, q) * inverse;
    if (v >= 0 && u + v <= 1 && t > 0 && t < closest) closest = t, which = k;
  }
  hit[i] = which;
}

K count_kmers(const unsigned char* R bases, int* R counts, int k, int n) {
  int i = X;
  if (i > n - k) return;
  int word = 0, reverse = 0;
  for (int j = 0; j < k; j++) {
    word = word * 4 + bases[i + j];
    reverse = reverse * 4 + 3 - bases[i + k - 1 - j];
  }
  atomicAdd(&counts[min(word, reverse)], 1);
}

__device__ float flux(float momentum, float h) { return momentum * momentum / h + 4.905f * h * h; }

K shallow_water(const float* R q, float* R next, float c, int n, int m) {
  int j = X, i = Y;
  if (i < 1 || j < 1 || i >= n - 1 || j >= m - 1) return;
  const float *h = q, *hu = q + n * m, *hv = q + 2 * n * m;
  int p = i * m + j, S = p + m, N = p - m, E = p + 1, W = p - 1;
  next[p] = 0.25f * (h[S] + h[N] + h[E] + h[W]) - c * (hu[S] - hu[N] + hv[E] - hv[W]);
  next[n * m + p] =
      0.25f * (hu[S] + hu[N] + hu[E] + hu[W]) -
      c * (flux(hu[S], h[S]) - flux(hu[N], h[N]) + hu[E] * hv[E] / h[E] - hu[W] * hv[W] / h[W]);
  next[2 * n * m + p] =
      0.25f * (hv[S] + hv[N] + hv[E] + hv[W]) -
      c * (hu[S] * hv[S] / h[S] - hu[N] * hv[N] / h[N] + flux(hv[E], h[E]) - flux(hv[W], h[W]));
}
