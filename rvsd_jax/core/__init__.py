"""The stages of vector space decomposition and the pipeline that composes them."""
