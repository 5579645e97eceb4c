"""CSV and Parquet files: their named columns, as features and labels."""
