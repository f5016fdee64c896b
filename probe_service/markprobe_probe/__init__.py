"""The probe service: it queries targets for the samples that the analysis service requests, and computes no verdict."""
