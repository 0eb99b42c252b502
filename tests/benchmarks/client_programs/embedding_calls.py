"""Embeddings by LangChain and by LlamaIndex."""

import os

from langchain_openai import OpenAIEmbeddings
from llama_index.embeddings.openai_like import OpenAILikeEmbedding

API, KEY, MODEL = f"{os.environ['ADDRESS']}/v1", os.environ["KEY"], os.environ["MODEL"]

by_langchain = OpenAIEmbeddings(model=MODEL, base_url=API, api_key=KEY, check_embedding_ctx_length=False)
by_llama_index = OpenAILikeEmbedding(model_name=MODEL, api_base=API, api_key=KEY)
for vector in (by_langchain.embed_query("Paris is in France."), by_llama_index.get_text_embedding("Rome.")):
    print(f"{len(vector)} numbers:", [round(number, 3) for number in vector[:3]])
