// The one BLAS function that llama.cpp's BLAS backend calls, with a count of the calls.
#pragma once

enum CBLAS_ORDER { CblasRowMajor };
enum CBLAS_TRANSPOSE { CblasNoTrans, CblasTrans };

extern "C" {
int sgemm_calls = 0;
}

inline void cblas_sgemm(CBLAS_ORDER, CBLAS_TRANSPOSE turn_a, CBLAS_TRANSPOSE turn_b, int rows,
                        int columns, int depth, float alpha, const float* a, int a_stride,
                        const float* b, int b_stride, float beta, float* c, int c_stride) {
    sgemm_calls++;
    for (int m = 0; m < rows; m++) {
        for (int n = 0; n < columns; n++) {
            float sum = 0;
            for (int k = 0; k < depth; k++) {
                sum += a[turn_a ? k * a_stride + m : m * a_stride + k] *
                       b[turn_b ? n * b_stride + k : k * b_stride + n];
            }
            c[m * c_stride + n] = alpha * sum + (beta ? beta * c[m * c_stride + n] : 0);
        }
    }
}
