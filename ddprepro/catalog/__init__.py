"""The catalog of cases and known errors: their records, pages and signatures, and how to look them up."""
