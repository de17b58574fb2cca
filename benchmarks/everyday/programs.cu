// Plain CUDA for the whole programs: the peer of mpm.gk, and references for lbm.gk and rk45.gk.
#define K extern "C" __global__ void
#define R __restrict__
#define X (int)(blockIdx.x * blockDim.x + threadIdx.x)
#define Y (int)(blockIdx.y * blockDim.y + threadIdx.y)

// One-sided Jacobi. U and V are rotations.
__device__ void svd(const float F[3][3], float U[3][3], float s[3], float V[3][3]) {
  for (int i = 0; i < 3; i++)
    for (int j = 0; j < 3; j++) U[i][j] = F[i][j], V[i][j] = i == j;
  for (int sweep = 0; sweep < 5; sweep++)
    for (int p = 0; p < 2; p++)
      for (int q = p + 1; q < 3; q++) {
        float a = 0, b = 0, c = 0;
        for (int i = 0; i < 3; i++)
          a += U[i][p] * U[i][p], b += U[i][q] * U[i][q], c += U[i][p] * U[i][q];
        if (fabsf(c) > 1e-30f) {
          float z = (b - a) / (2 * c), t = copysignf(1.f, z) / (fabsf(z) + sqrtf(1 + z * z));
          float cs = rsqrtf(1 + t * t), sn = cs * t;
          for (int i = 0; i < 3; i++) {
            float up = U[i][p], uq = U[i][q], vp = V[i][p], vq = V[i][q];
            U[i][p] = cs * up - sn * uq, U[i][q] = sn * up + cs * uq;
            V[i][p] = cs * vp - sn * vq, V[i][q] = sn * vp + cs * vq;
          }
        }
      }
  for (int j = 0; j < 3; j++) {
    s[j] = sqrtf(U[0][j] * U[0][j] + U[1][j] * U[1][j] + U[2][j] * U[2][j]);
    for (int i = 0; i < 3; i++) U[i][j] /= s[j];
  }
  float det = (U[1][0] * U[2][1] - U[2][0] * U[1][1]) * U[0][2] +
              (U[2][0] * U[0][1] - U[0][0] * U[2][1]) * U[1][2] +
              (U[0][0] * U[1][1] - U[1][0] * U[0][1]) * U[2][2];
  if (det < 0) {
    for (int i = 0; i < 3; i++) U[i][2] = -U[i][2];
    s[2] = -s[2];
  }
}

__device__ void stencil(const float* x, float dx, int base[3], float fx[3], float w[3][3]) {
  for (int d = 0; d < 3; d++) {
    float at = x[d] / dx;
    base[d] = (int)(at - 0.5f);
    float f = fx[d] = at - base[d];
    w[0][d] = 0.5f * (1.5f - f) * (1.5f - f);
    w[1][d] = 0.75f - (f - 1) * (f - 1);
    w[2][d] = 0.5f * (f - 0.5f) * (f - 0.5f);
  }
}

K to_grid(const float* R x, const float* R v, const float* R C, float* R F, float* R gv,
          float* R gm, float dt, float dx, float vol, float mass, float mu, float lam, int n,
          int g) {
  int q = X;
  if (q >= n) return;
  int base[3];
  float fx[3], w[3][3], f[3][3], U[3][3], s[3], V[3][3], rotation[3][3], A[3][3], J = 1;
  stencil(x + 3 * q, dx, base, fx, w);
  for (int i = 0; i < 3; i++)
    for (int j = 0; j < 3; j++) {
      f[i][j] = 0;
      for (int k = 0; k < 3; k++)
        f[i][j] += ((i == k) + dt * C[9 * q + 3 * i + k]) * F[9 * q + 3 * k + j];
    }
  svd(f, U, s, V);
  for (int i = 0; i < 3; i++) J *= s[i] = fminf(fmaxf(s[i], 1 - 2.5e-2f), 1 + 4.5e-3f);
  for (int i = 0; i < 3; i++)
    for (int j = 0; j < 3; j++) {
      f[i][j] = rotation[i][j] = 0;
      for (int k = 0; k < 3; k++)
        f[i][j] += U[i][k] * s[k] * V[j][k], rotation[i][j] += U[i][k] * V[j][k];
      F[9 * q + 3 * i + j] = f[i][j];
    }
  for (int i = 0; i < 3; i++)
    for (int j = 0; j < 3; j++) {
      float stress = i == j ? lam * J * (J - 1) : 0;
      for (int k = 0; k < 3; k++) stress += 2 * mu * (f[i][k] - rotation[i][k]) * f[j][k];
      A[i][j] = -dt * vol * 4 / (dx * dx) * stress + mass * C[9 * q + 3 * i + j];
    }
  for (int i = 0; i < 3; i++)
    for (int j = 0; j < 3; j++)
      for (int k = 0; k < 3; k++) {
        float a = (i - fx[0]) * dx, b = (j - fx[1]) * dx, c = (k - fx[2]) * dx;
        float weight = w[i][0] * w[j][1] * w[k][2];
        int node = ((base[0] + i) * g + base[1] + j) * g + base[2] + k;
        for (int d = 0; d < 3; d++)
          atomicAdd(&gv[3 * node + d],
                    weight * (mass * v[3 * q + d] + A[d][0] * a + A[d][1] * b + A[d][2] * c));
        atomicAdd(&gm[node], weight * mass);
      }
}

K on_grid(float* R gv, const float* R gm, float dt, int g) {
  int at[3] = {(int)blockIdx.z, Y, X};
  if (at[1] >= g || at[2] >= g) return;
  int node = (at[0] * g + at[1]) * g + at[2];
  if (gm[node] > 0)
    for (int d = 0; d < 3; d++) {
      float u = gv[3 * node + d] / gm[node] + (d == 1 ? dt * -9.8f : 0);
      gv[3 * node + d] = (at[d] < 3 && u < 0) || (at[d] > g - 3 && u > 0) ? 0 : u;
    }
}

K to_particles(float* R x, float* R v, float* R C, const float* R gv, float dt, float dx, int n,
               int g) {
  int q = X;
  if (q >= n) return;
  int base[3];
  float fx[3], w[3][3], nv[3] = {}, nC[3][3] = {};
  stencil(x + 3 * q, dx, base, fx, w);
  for (int i = 0; i < 3; i++)
    for (int j = 0; j < 3; j++)
      for (int k = 0; k < 3; k++) {
        float weight = w[i][0] * w[j][1] * w[k][2], to[3] = {i - fx[0], j - fx[1], k - fx[2]};
        int node = ((base[0] + i) * g + base[1] + j) * g + base[2] + k;
        for (int d = 0; d < 3; d++) {
          float u = gv[3 * node + d];
          nv[d] += weight * u;
          for (int e = 0; e < 3; e++) nC[d][e] += 4 / dx * weight * u * to[e];
        }
      }
  for (int d = 0; d < 3; d++) {
    v[3 * q + d] = nv[d];
    x[3 * q + d] += dt * nv[d];
    for (int e = 0; e < 3; e++) C[9 * q + 3 * d + e] = nC[d][e];
  }
}

K lbm(const float* R f, float* R out, const bool* R solid, float omega, int n) {
  const int EX[19] = {0, 1, -1, 0, 0, 0, 0, 1, -1, 1, -1, 1, -1, 1, -1, 0, 0, 0, 0};
  const int EY[19] = {0, 0, 0, 1, -1, 0, 0, 1, -1, -1, 1, 0, 0, 0, 0, 1, -1, 1, -1};
  const int EZ[19] = {0, 0, 0, 0, 0, 1, -1, 0, 0, 0, 0, 1, -1, -1, 1, 1, -1, -1, 1};
  int k = X, j = Y, i = blockIdx.z, here = (i * n + j) * n + k;
  if (j >= n || k >= n || solid[here]) return;
  long long cells = (long long)n * n * n;
  float g[19], rho = 0, ux = 0, uy = 0, uz = 0;
  for (int q = 0; q < 19; q++) {
    int from = ((i - EX[q] + n) % n * n + (j - EY[q] + n) % n) * n + (k - EZ[q] + n) % n;
    int opposite = q == 0 ? 0 : q % 2 ? q + 1 : q - 1;
    g[q] = solid[from] ? f[opposite * cells + here] : f[q * cells + from];
    rho += g[q], ux += EX[q] * g[q], uy += EY[q] * g[q], uz += EZ[q] * g[q];
  }
  ux /= rho, uy /= rho, uz /= rho;
  for (int q = 0; q < 19; q++) {
    float e = EX[q] * ux + EY[q] * uy + EZ[q] * uz, w = (q == 0 ? 12 : q < 7 ? 2 : 1) / 36.f;
    float rest = w * rho * (1 + 3 * e + 4.5f * e * e - 1.5f * (ux * ux + uy * uy + uz * uz));
    out[q * cells + here] = g[q] + omega * (rest - g[q]);
  }
}

// Classical Runge-Kutta, with many equal steps.
K lorenz(const double* R start, const double* R rho, double* R out, double end, int steps, int n) {
  int i = X;
  if (i >= n) return;
  double y[3] = {start[3 * i], start[3 * i + 1], start[3 * i + 2]}, h = end / steps;
  for (int t = 0; t < steps; t++) {
    double k[3] = {}, total[3] = {};
    for (int s = 0; s < 4; s++) {
      double reach = s == 3 ? h : h / 2;
      double a = y[0] + reach * k[0], b = y[1] + reach * k[1], c = y[2] + reach * k[2];
      k[0] = 10 * (b - a), k[1] = a * (rho[i] - c) - b, k[2] = a * b - 8. / 3 * c;
      for (int d = 0; d < 3; d++) total[d] += (s == 1 || s == 2 ? 2 : 1) * k[d];
    }
    for (int d = 0; d < 3; d++) y[d] += h / 6 * total[d];
  }
  for (int d = 0; d < 3; d++) out[3 * i + d] = y[d];
}
